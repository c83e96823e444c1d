"""The run that a measured step is part of."""

EPOCHS = 100
STEADY_EPOCH = 3
"""No method resets its state in it, and every term of every loss is switched on."""
BATCHES_PER_EPOCH = 1_000_000
"""So many that no race leaves its epoch, and a multiple of each method's period."""
STEADY_BATCH = STEADY_EPOCH * BATCHES_PER_EPOCH
