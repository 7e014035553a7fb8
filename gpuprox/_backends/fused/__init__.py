"""Our kernels as operations that PyTorch and JAX can differentiate, batch and compile."""
