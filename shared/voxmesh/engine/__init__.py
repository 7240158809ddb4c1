"""The autoregressive engine: a language model over a paged KV cache, its drafters and its ranks."""
