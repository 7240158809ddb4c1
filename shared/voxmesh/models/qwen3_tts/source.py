"""What the stages read from a Qwen3-TTS checkpoint. transformers has no classes for its configs, so they stay plain."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from transformers import Qwen2Tokenizer

from voxmesh.chat.template import without_added_tokens
from voxmesh.core.sampling import SamplingParams
from voxmesh.errors import StartupError
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import RandomWeights, Weights

CODEC_CONFIG = "speech_tokenizer/config.json"
CODEC_WEIGHTS = "speech_tokenizer/model.safetensors"
CODEC_TYPE = "qwen3_tts_tokenizer_12hz"
MAIN_PREFIXES = ("talker.", "speaker_encoder.")
CODEC_PREFIXES = ("encoder.", "decoder.")
# The published configs leave these sizes to the defaults of the makers' package.
SPEAKER_ENCODER_DEFAULTS = {
    "mel_dim": 128,
    "enc_dim": 1024,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}


def _decoder_config(fields: dict[str, Any], **overrides: Any) -> Any:
    """Return a config in the form that `Decoder` reads. M-RoPE is plain RoPE here, since all its axes are equal."""
    return SimpleNamespace(**fields | overrides, rope_parameters={"rope_theta": fields["rope_theta"]})


class Source:
    def __init__(self, checkpoint: Checkpoint, random_weights: bool = False) -> None:
        self.checkpoint = checkpoint
        self._random_weights = random_weights
        config: Any = SimpleNamespace(**checkpoint.json("config.json"))
        if config.tokenizer_type != CODEC_TYPE:
            raise StartupError(f"{checkpoint.name} has the codec {config.tokenizer_type}; only the 12 Hz one is served")
        self.config = config
        self.kind: str = config.tts_model_type  # This is base, custom_voice or voice_design.
        full_attention = {"model_type": "qwen3", "sliding_window": None}
        self.talker = _decoder_config(config.talker_config, **full_attention)
        self.predictor = _decoder_config(self.talker.code_predictor_config, **full_attention)
        codec = checkpoint.json(CODEC_CONFIG)
        self.codec_decoder = _decoder_config(codec["decoder_config"], model_type="llama")
        self.codec_encoder: Any = SimpleNamespace(**codec["encoder_config"])
        speaker_encoder = getattr(config, "speaker_encoder_config", None) or {}
        self.speaker_encoder: Any = SimpleNamespace(**SPEAKER_ENCODER_DEFAULTS | speaker_encoder)

    def weights(self, prefix: str, device: torch.device | str = "cpu") -> Weights | RandomWeights:
        """Open the part of the model whose tensors have this prefix. Random weights are made on `device`."""
        if self._random_weights:
            return RandomWeights(device)
        is_codec = prefix in CODEC_PREFIXES
        weights = Weights(self.checkpoint, prefix, device=device, file=CODEC_WEIGHTS if is_codec else "")
        weights.refuse_outside(*(CODEC_PREFIXES if is_codec else MAIN_PREFIXES))
        return weights

    def load_tokenizer(self) -> Callable[[str], list[int]]:
        """Return a function from text to tokens. A user's <|im_end|> stays text."""
        for name in ("vocab.json", "merges.txt"):  # transformers would make an empty tokenizer without them.
            self.checkpoint.file(name)
        with self.checkpoint.reading("vocab.json"):
            tokenizer = without_added_tokens(Qwen2Tokenizer.from_pretrained(self.checkpoint.folder).backend_tokenizer)
        return lambda text: tokenizer.encode(text).ids

    def default_sampling(self) -> tuple[SamplingParams, SamplingParams]:
        """Return the makers' settings for a frame's first code, and for its other codes."""
        given = self.checkpoint.json("generation_config.json")

        def params(prefix: str, switch: str, repetition_penalty: float) -> SamplingParams:
            temperature = given.get(f"{prefix}temperature", 0.9) if given.get(switch, True) else 0
            top_k, top_p = given.get(f"{prefix}top_k", 50), given.get(f"{prefix}top_p", 1)
            return SamplingParams(temperature, top_k, top_p, repetition_penalty)

        penalty = given.get("repetition_penalty", 1.05)
        return params("", "do_sample", penalty), params("subtalker_", "subtalker_dosample", 1)
