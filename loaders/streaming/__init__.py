"""Loaders for sets that stay off the device: batches are decoded ahead, and copied to fixed inputs."""
