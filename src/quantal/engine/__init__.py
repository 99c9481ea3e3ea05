"""Schedules loop nests from shapes and strides, and binds programs to kernels."""
