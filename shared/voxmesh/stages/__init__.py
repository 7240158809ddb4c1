"""Workers that serve every family: each takes the model that a family gives it."""
