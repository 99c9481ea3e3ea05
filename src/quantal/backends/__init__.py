"""Back ends compile programs and loop templates to kernels, and launch them. They have no operator-specific code."""
