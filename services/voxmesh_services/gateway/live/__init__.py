"""A live conversation, whatever carries it."""
