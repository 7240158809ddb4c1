"""/v1/responses: OpenAI's Responses API, over HTTP and on a WebSocket. It makes the same request as a chat."""
