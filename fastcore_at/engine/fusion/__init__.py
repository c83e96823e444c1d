"""Runs a plain model's convolutions, batch-norms, adds and activations as fused kernels."""

from fastcore_at.engine.fusion.accelerated import accelerate, explain, plain
from fastcore_at.engine.fusion.fuser import Fuser, forced
from fastcore_at.engine.fusion.stages import Purpose
from fastcore_at.engine.fusion.weights import Weights

__all__ = ["Fuser", "Purpose", "Weights", "accelerate", "explain", "forced", "plain"]
