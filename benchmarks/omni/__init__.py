"""Qwen3-Omni at the published sizes, on random weights."""
