"""Piper voices, cut into talker and vocoder."""
