"""The public operators. Each validates its arguments and selects a formula."""
