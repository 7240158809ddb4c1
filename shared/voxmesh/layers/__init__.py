"""The layers of a decoder, built on the kernel interface."""
