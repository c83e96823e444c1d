"""Adversarial training on fused Triton kernels."""
