"""The autoregressive engine. `blocks` and `scheduler` are policy: no torch, no sockets."""
