"""Decoders, towers, the code predictor and codec layers, built on the kernel interface."""
