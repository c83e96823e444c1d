"""The baselines: stock PyTorch as a careful user would write it. Nothing here imports fastcore_at."""
