"""Whisper: a clip in, its transcript out."""
