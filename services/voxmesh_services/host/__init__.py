"""What every process needs: gRPC, health, logs and metrics."""
