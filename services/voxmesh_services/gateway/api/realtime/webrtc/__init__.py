"""Realtime sessions over WebRTC. Only `calls` can be imported without the `webrtc` extra."""
