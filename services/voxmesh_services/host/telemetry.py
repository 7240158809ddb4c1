"""Keeping the libraries from phoning home."""

import os

OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime otherwise stores a device id, and uploads events
    "HF_HUB_DISABLE_TELEMETRY": "1",  # the hub's client otherwise describes the environment in each download
}


def disable_telemetry() -> None:
    """Call it before they are imported. Processes that are started later inherit it."""
    for name, value in OPT_OUTS.items():
        os.environ.setdefault(name, value)
