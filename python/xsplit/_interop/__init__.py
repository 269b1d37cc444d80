"""Adapts calls to torch.compile, autograd and CuPy."""
