# For real use on a CPU: voxmesh serve --config deploy/cpu.yaml
ears: nvidia/parakeet-tdt-0.6b-v3
thinker: HuggingFaceTB/SmolLM2-360M-Instruct  # with more cores, try Qwen/Qwen3-1.7B
quantize: int8
voice: af_heart  # on two cores, a Piper voice such as en_US-ljspeech-medium starts sooner
