"""Numbered, credit-controlled streams over ZeroMQ. Nothing here knows a model."""

# The version of all that a gateway and its stages send each other: frames, chunks and descriptions. A gateway uses only
# stages of its own version. Raise the number, here and in the chart's Chart.yaml, with any incompatible change.
LINK_VERSION = 1
