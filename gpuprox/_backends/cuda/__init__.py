"""The CUDA engine: a tiled kernel for CuPy arrays, with the trace inlined."""
