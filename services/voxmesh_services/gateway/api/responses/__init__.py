"""/v1/responses: OpenAI's Responses API, on the same request as chat."""
