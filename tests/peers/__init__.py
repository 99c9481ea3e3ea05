"""Wrappers that run single operators in other libraries, for tests and benchmarks."""
