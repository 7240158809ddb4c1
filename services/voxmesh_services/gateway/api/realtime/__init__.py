"""/v1/realtime: a live conversation over a WebSocket, in OpenAI's Realtime protocol."""
