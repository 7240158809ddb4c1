"""Checkpoints: their files, and the tensors in them."""
