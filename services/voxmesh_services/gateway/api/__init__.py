"""The public protocols: gRPC, HTTP and Realtime."""
