"""The engine's policy: which tokens run, in which blocks. It uses neither torch nor sockets."""
