"""The autoregressive engine. `blocks`, `scheduler` and `speculation` are policy: no torch, no sockets."""
