"""Triton kernels, each a torch.library operator beside its PyTorch reference."""
