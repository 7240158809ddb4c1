"""One folder for each model. Its `__init__` declares it as `MODEL`, without importing torch."""
