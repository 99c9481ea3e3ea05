"""Error metrics, model comparison and runtime identification."""
