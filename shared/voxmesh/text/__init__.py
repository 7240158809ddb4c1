"""Text on its way in and out: templates, tool calls, clauses and reading aloud."""
