"""The kernels of a network's passes: convolutions, batch-norm and what is fused around them.

Activations are contiguous (N, H, W, C) with C a multiple of 8, and weights (O, KH, KW, I).

A *table* is (groups, 4, C): batch-norm's mean, 1/std, scale and shift for each equal share of the batch.
A *gate* is what an activation's backward needs: a bit an element for ReLU, the slope for SiLU.
An operator returns an empty tensor for a result that was not asked for.
"""
