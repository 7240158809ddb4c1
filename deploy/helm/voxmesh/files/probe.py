"""SERVICE SECONDS PORT...: gRPC health on several ports, where the kubelet's own probe takes one."""

import os
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

service, seconds, *ports = sys.argv[1:]
for port in ports:
    host = os.environ["POD_IP"]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        health = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=float(seconds))
    if health.status != HealthCheckResponse.SERVING:
        sys.exit(f"port {port} is not serving")
