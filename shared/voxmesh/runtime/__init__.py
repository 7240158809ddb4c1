"""The actor that runs a stage, and the contract of the worker inside it."""
