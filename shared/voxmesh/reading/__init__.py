"""Text on its way to a voice: clauses, Markdown, numbers in words, and phonemes."""
