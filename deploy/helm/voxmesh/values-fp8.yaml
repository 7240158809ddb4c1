# Goes after values-one-gpu.yaml. FP8 weights leave an H100 room for several times as many contexts.
stages:
  thinker:
    options: {quantize: fp8}
