# Goes after values-one-gpu.yaml, and fits Qwen3-Omni on one GPU of 48 GB with 4-bit weights.
stages:
  thinker:
    options: {quantize: int4}
