"""What the stages read from a Qwen3-Omni checkpoint, or with --random-weights from its config alone."""

import itertools
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import Qwen3OmniMoeConfig

from voxmesh.chat.reasoning import ReasoningForm
from voxmesh.chat.template import NO_OPTIONS, ChatTemplate, Template
from voxmesh.chat.tools import CallForm
from voxmesh.chat.turns import Turn
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.stages.vocoder.codec_vocoder import frame_samples
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.checkpoint import Checkpoint, ProcessorPart
from voxmesh.weights.tensors import RandomWeights, Weights

# The talker also reads the thinker's embedding table, so that tokens are all that it needs of a reply.
PREFIXES: dict[Stage, tuple[str, ...]] = {
    "encoder": ("thinker.audio_tower.", "thinker.visual."),
    "thinker": ("thinker.model.", "thinker.lm_head."),
    "talker": ("talker.",),
    "vocoder": ("code2wav.",),
}
DECODER_STAGES = ("thinker", "talker")
NUM_BYTE_VALUES = 256
# transformers warns of the published config's M-RoPE keys, which its own model reads.
logging.getLogger("transformers.modeling_rope_utils").addFilter(lambda record: "mrope" not in record.getMessage())


def read_config(checkpoint: Checkpoint) -> Any:
    return Qwen3OmniMoeConfig.from_dict(checkpoint.json("config.json"))


def frame_seconds(config: Any) -> float:
    """Return the length of the audio that code2wav makes from one frame of codes."""
    return frame_samples(config.code2wav_config) / OUTPUT_RATE


class Source:
    def __init__(self, settings: Settings) -> None:
        self.checkpoint = Checkpoint(settings.model)
        self._random = settings.random_weights
        self._template_file = settings.chat_template
        self.config = read_config(self.checkpoint)

    def weights(self, stage: Stage, device: torch.device | str = "cpu") -> Weights | RandomWeights:
        """Open the stage's weights. Random weights are made on `device`."""
        if stage in ("talker", "vocoder") and not self.config.enable_audio_output:
            raise StartupError(f"{self.checkpoint.name} has no talker, so it serves text only")
        if self._random:
            return RandomWeights(device)
        weights = Weights(self.checkpoint, *PREFIXES[stage], device=device if stage in DECODER_STAGES else "cpu")
        weights.refuse_outside(*itertools.chain(*PREFIXES.values()))
        return weights

    @cached_property
    def template(self) -> Template:
        if self._random and not self.checkpoint.has("tokenizer_config.json"):
            return ByteTemplate(self.config)
        return ChatTemplate(self.checkpoint, self._template_file)

    def processor_config(self, part: ProcessorPart) -> dict[str, Any]:
        """Random weights may come with no such file, and then the model's config gives the sizes."""
        if not self._random or any(map(self.checkpoint.has, ("processor_config.json", "preprocessor_config.json"))):
            return self.checkpoint.processor_config(part)
        thinker = self.config.thinker_config
        return {
            "feature_size": thinker.audio_config.num_mel_bins,
            "patch_size": thinker.vision_config.patch_size,
            "temporal_patch_size": thinker.vision_config.temporal_patch_size,
            "merge_size": thinker.vision_config.spatial_merge_size,
            "min_pixels": 3136,  # These two limits are the published ones.
            "max_pixels": 12845056,
        }


class ByteTemplate:
    """This stands in for a tokenizer if there is only a config. Each byte is a token, which decodes to its number."""

    controls: Sequence[str] = ()
    call_form = CallForm.PROMPTED
    reasoning_form: ReasoningForm | None = None

    def __init__(self, config: Any) -> None:
        self._config = config
        self.eos_token = config.im_end_token_id
        fields = [*vars(config).items(), *vars(config.thinker_config).items()]
        special = {value for name, value in fields if name.endswith("token_id")}
        free = (token for token in range(config.thinker_config.text_config.vocab_size) if token not in special)
        self._tokens = list(itertools.islice(itertools.cycle(free), NUM_BYTE_VALUES))

    def tokenizer_json(self) -> str:
        raise InvalidInput("JSON and logprobs are not supported without the checkpoint's tokenizer")

    def added_token(self, text: str) -> int | None:
        return None

    def decode(self, tokens: list[int]) -> str:
        return "".join(f"{token} " for token in tokens)

    def decode_stream(self) -> Callable[[int], str]:
        return lambda token: self.decode([token])

    def encode_text(self, text: str) -> list[int]:
        return [self._tokens[byte] for byte in text.encode()]

    def encode(self, turns: Sequence[Turn], options: Options = NO_OPTIONS) -> list[int]:
        if options.tools or any(turn["role"] == "tool" for turn in turns):
            raise InvalidInput("tools are not supported without the checkpoint's tokenizer")
        config = self._config
        thinker = self._config.thinker_config
        newline = self.encode_text("\n")
        tokens = []
        for turn in turns:
            tokens += [config.im_start_token_id, getattr(config, f"{turn['role']}_token_id"), *newline]
            parts = turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]
            for part in parts:
                if "text" in part:
                    tokens += self.encode_text(part["text"])
                else:
                    start = thinker.audio_start_token_id if part["type"] == "audio" else thinker.vision_start_token_id
                    tokens += [start, getattr(thinker, f"{part['type']}_token_id"), *newline]
            tokens += [config.im_end_token_id, *newline]
        return [*tokens, config.im_start_token_id, config.assistant_token_id, *newline]
