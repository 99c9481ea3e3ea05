"""The GPU back ends: one C renderer, with CUDA and OpenCL as its dialects."""
