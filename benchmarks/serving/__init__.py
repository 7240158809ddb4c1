"""Whole meshes: latency, capacity, overhead and faults."""
