"""Import this before loading a saved PyTorch program that holds the operator `gpuprox::run`, which it registers."""

import gpuprox._backends.torch  # noqa: F401
