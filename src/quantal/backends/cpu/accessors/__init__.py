"""Operand accessors, which emit the loads and stores of the vector loop.

The loop accesses only operands that are contiguous, or constant for one iteration. All others are staged in a scratch
buffer, one segment or tile at a time, and so are the elements that remain after the last full vector.
"""
