"""The public protocols: gRPC, OpenAI's HTTP and WebSocket APIs, and Wyoming."""
