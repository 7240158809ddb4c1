"""Peers and helpers that the benchmarks share. None of them is a script."""
