"""Chat templates, histories, tools, grammars and replies. Nothing here imports torch."""
