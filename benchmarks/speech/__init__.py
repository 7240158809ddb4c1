"""Transcription, synthesis and live conversation."""
