"""Numbered, credit-controlled streams over ZeroMQ. Nothing here knows a model."""
