"""/v1/chat/completions: OpenAI's chat API."""
