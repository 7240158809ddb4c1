"""Base classes for models whose encoder towers feed a text decoder, such as SmolVLM and Qwen2-Audio."""
