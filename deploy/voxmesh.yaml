# A cascade with better hearing and two voices: voxmesh serve --config deploy/voxmesh.yaml
# The keys are the flags of `voxmesh serve --help`.
host: 127.0.0.1
http_port: 8000
grpc_port: 50051
ears: openai/whisper-base
voice:
  - en_US-ljspeech-medium
  - en_US-john-medium
max_requests: 32
