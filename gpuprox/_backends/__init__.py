"""Run programs: with any array library, as CPU kernels or as CUDA kernels."""
