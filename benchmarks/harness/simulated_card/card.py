"""The simulated H100: how long each step takes, and the one timeline on which all stages' steps run in turn."""

import fcntl
import json
import mmap
import time
from pathlib import Path
from typing import Any

from tts import configs

PUBLISHED = json.loads((Path(__file__).parents[2] / "qwen3-omni-30b/config.json").read_text())
TTS_TALKER = configs.talker_config(configs.PUBLISHED["1.7B"], "custom_voice")
TALKERS = {  # The talker's config and its predictor's, by model type. The two codecs cost about the same.
    "qwen3_omni_moe": (PUBLISHED["talker_config"]["text_config"], PUBLISHED["talker_config"]["code_predictor_config"]),
    "qwen3_tts": (TTS_TALKER, TTS_TALKER["code_predictor_config"]),
}
BYTES_PER_SECOND = 0.8 * 3.0e12  # of what the card copies
FLOPS = 0.5 * 790e12  # of what it reaches on a large bfloat16 product
KERNEL_SECONDS = 2e-6  # between two kernels of a graph
KERNELS_PER_LAYER = 5
WEIGHT_BYTES = 2
CODE2WAV_BYTES = 0.43e9
CODE2WAV_FLOP_PER_FRAME = 5e9
CODE2WAV_KERNELS = 100


def _seconds(num_bytes: float, flop: float, kernels: int) -> float:
    return max(num_bytes / BYTES_PER_SECOND, flop / FLOPS) + kernels * KERNEL_SECONDS


def _layers_seconds(config: dict[str, Any], tokens: int) -> float:
    """Each token visits experts at random, and each visited expert is read once."""
    hidden = config["hidden_size"]
    dense = 2 * hidden * config["head_dim"] * (config["num_attention_heads"] + config["num_key_value_heads"])
    read = used = 3 * hidden * config["intermediate_size"]
    if experts := config.get("num_experts"):
        top_k = config["num_experts_per_tok"]
        expert = 3 * hidden * config["moe_intermediate_size"]
        dense += hidden * (experts + 3 * config["shared_expert_intermediate_size"])
        read = expert * experts * (1 - (1 - top_k / experts) ** tokens)
        used = expert * top_k
    layer = _seconds(WEIGHT_BYTES * (dense + read), 2 * tokens * (dense + used), KERNELS_PER_LAYER)
    return config["num_hidden_layers"] * layer


def _draw_seconds(config: dict[str, Any], rows: int) -> float:
    head = config["hidden_size"] * config["vocab_size"]
    return _seconds(WEIGHT_BYTES * head, 2 * rows * head, 3)


def step_seconds(model_type: str, name: str, rows: int) -> float:
    """Of one replay of the graph runner with that name."""
    thinker = PUBLISHED["thinker_config"]["text_config"]
    talker, predictor = TALKERS[model_type]
    match name.split():
        case ["the", "thinker's", "step"]:
            return _layers_seconds(thinker, rows)
        case ["the", "thinker's", "draw"]:
            return _draw_seconds(thinker, rows)
        case ["the", "talker's", "prefill"]:
            return _layers_seconds(talker, rows)
        case ["the", "talker's", "frame"]:
            code = _layers_seconds(predictor, rows) + _draw_seconds(predictor, rows)
            return (
                _layers_seconds(talker, rows) + _draw_seconds(talker, rows) + (predictor["num_code_groups"] - 1) * code
            )
        case ["code2wav's", "chunks", "of", frames, "frames"]:
            return _seconds(CODE2WAV_BYTES, rows * int(frames) * CODE2WAV_FLOP_PER_FRAME, CODE2WAV_KERNELS)
    raise ValueError(f"no time is stated for {name}")


def least_first_audio_seconds(model_type: str, callers: int, thinker_tokens: int, talker_tokens: int) -> float:
    """Until the last caller's first audio, if each stage served them all in one step and the host took no time."""
    steps = {
        "the thinker's step": callers * thinker_tokens,
        "the thinker's draw": callers if thinker_tokens else 0,
        "the talker's prefill": callers * talker_tokens,
        "the talker's frame": callers,
        "code2wav's chunks of 1 frames": callers,
    }
    return sum(step_seconds(model_type, name, rows) for name, rows in steps.items() if rows)


class Card:
    """Steps run in the order of their launches, whatever their process or stream. It is a file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._file = open(folder / "card", "a+b")  # noqa: SIM115
        self._file.truncate(16)
        self._cells = memoryview(mmap.mmap(self._file.fileno(), 16)).cast("d")  # when it is free; all its work so far

    def launch(self, seconds: float) -> float:
        """Returns the moment at which the step ends."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        ends_at = self._cells[0] = max(self._cells[0], time.monotonic()) + seconds
        self._cells[1] += seconds
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return ends_at

    def busy_seconds(self) -> float:
        """Up to now."""
        free_at, launched_seconds = self._cells
        return launched_seconds - max(0, free_at - time.monotonic())
