"""The portable kernels: one source for NVIDIA and AMD GPUs, and for Triton's interpreter."""
