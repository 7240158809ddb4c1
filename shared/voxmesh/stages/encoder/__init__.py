"""The encoder's worker, and the base class of speech recognisers."""
