"""The vocoder's worker, and the streaming of convolutional decoders."""
