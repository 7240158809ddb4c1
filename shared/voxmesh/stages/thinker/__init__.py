"""The thinker's worker, and its cache of encoded media."""
