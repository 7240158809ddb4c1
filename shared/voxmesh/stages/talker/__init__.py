"""The talkers' workers: one for voices that speak a clause at a time, and one for models that make codec frames."""
