"""The CPU engine: SIMD kernels for NumPy arrays, compiled from a trace by LLVM."""
