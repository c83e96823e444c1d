"""The training step: precision, capture, the optimiser and averaging."""
