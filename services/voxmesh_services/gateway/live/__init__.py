"""A live conversation, independent of the API that carries it."""
