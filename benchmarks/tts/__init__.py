"""Qwen3-TTS on random weights."""
