"""Benchmarks against stock PyTorch. Run `python -m benchmarks --help` from the checkout."""
