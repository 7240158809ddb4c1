"""Turning off the telemetry of third-party libraries."""

import os

OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime otherwise stores a device id, and uploads events
    "HF_HUB_DISABLE_TELEMETRY": "1",  # the hub's client otherwise describes the environment in each download
}


def disable_telemetry() -> None:
    """Call this before the libraries are imported. Child processes inherit the variables."""
    for name, value in OPT_OUTS.items():
        os.environ.setdefault(name, value)
