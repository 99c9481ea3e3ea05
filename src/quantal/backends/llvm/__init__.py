"""LLVM without kernels: the IR builder, the JIT compiler, and generated CPython functions."""
