"""A prompt's rows: tokens with media spliced in, and their positions in time, height and width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmesh.chat.template import NO_OPTIONS, Template
from voxmesh.core.chunk import Chunk
from voxmesh.engine.tower_chat import MediaPrompt, media_token, placeholder_places, typed_turns
from voxmesh.errors import InvalidInput
from voxmesh.kernels.layout import Layout
from voxmesh.v1.types_pb2 import Message, Options


@dataclass
class OmniPrompt(MediaPrompt):
    """Its features are [media rows, 1 + deepstack levels, width]."""

    positions: np.ndarray  # [tokens, 3]
    talker_rows: np.ndarray  # the indices of the user turns
    talker_positions: np.ndarray
    header: list[int]  # the start of the assistant's turn


@dataclass
class Run:
    """Consecutive rows. Each lies at `offsets` from the run's position, and the next run `length` later."""

    tokens: list[int]
    offsets: np.ndarray
    length: float
    features: np.ndarray | None = None
    with_sound: bool = False


def _line(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32)[:, None].repeat(3, 1)


def _text(tokens: list[int]) -> list[Run]:
    return [Run(tokens, _line(len(tokens)), len(tokens))]


def _media(chunk: Chunk, config: Any) -> list[Run]:
    tensors = chunk.tensors
    depth = 1 + len(config.vision_config.deepstack_visual_indexes)
    parts = []  # (offsets, features)
    if "deepstack" in tensors:
        levels = np.concatenate([tensors["embeddings"][None], tensors["deepstack"]])
        offsets = np.indices((1, *levels.shape[1:-1])[-3:], np.float32).reshape(3, -1).T
        offsets[:, 0] = offsets[:, 0] * tensors.get("step_seconds", 0) * config.position_id_per_seconds
        if not 0 <= offsets[-1, 0] < 2**24:
            raise InvalidInput("field 'step_seconds' is negative or too large")
        parts.append((offsets, levels.reshape(depth, len(offsets), -1).swapaxes(0, 1)))
    if (sound := tensors["embeddings"] if not parts else tensors.get("sound")) is not None:
        parts.append((_line(len(sound)), np.pad(sound[:, None], ((0, 0), (0, depth - 1), (0, 0)))))
    offsets, features = (np.concatenate(own) for own in zip(*parts, strict=True))
    tail = offsets
    if len(parts) == 2:  # picture and sound interleave by time; the one that lasts longer sets what follows
        order = np.argsort(offsets[:, 0], kind="stable")
        is_sound = order >= len(parts[0][0])
        offsets = offsets[order]
        features = features[order]
        tail = offsets[np.flatnonzero(is_sound != is_sound[-1])[-1] + 1 :]
    run = Run([media_token(offsets, features)] * len(offsets), offsets, tail.max() + 1, features, len(parts) == 2)
    if run.with_sound:
        return [*_text([config.audio_start_token_id]), run, *_text([config.audio_end_token_id])]
    return [run]


def _positions(runs: Sequence[Run], kept: np.ndarray) -> np.ndarray:
    """Of the kept rows, as if the others were not there. Media is kept or left out whole."""
    if all(run.features is None for run in runs):
        return _line(int(kept.sum()))
    steps = [np.ones(len(r.tokens)) if r.features is None else np.pad([r.length], (len(r.tokens) - 1, 0)) for r in runs]
    offsets = np.concatenate([run.offsets * (run.features is not None) for run in runs])
    advance = np.concatenate(steps)[kept]
    return ((advance.cumsum() - advance)[:, None] + offsets[kept]).astype(np.float32)


def build_prompt(
    template: Template, config: Any, messages: Sequence[Message], media: Sequence[Chunk], options: Options = NO_OPTIONS
) -> OmniPrompt:
    thinker = config.thinker_config
    rendered = template.encode(typed_turns(messages, media), options)
    holders = (thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id)
    places = placeholder_places(rendered, holders, len(media))
    runs = []
    for start, end, chunk in zip([-1, *places], [*places, len(rendered)], [*media, None], strict=True):
        runs += _text(rendered[start + 1 : end]) + (_media(chunk, thinker) if chunk else [])
    tokens = np.array([token for run in runs for token in run.tokens])
    turn_starts = np.maximum.accumulate(np.where(tokens == config.im_start_token_id, np.arange(len(tokens)), 0))
    for_talker = tokens[np.minimum(turn_starts + 1, len(tokens) - 1)] == config.user_token_id
    # transformers' talker is not told of a video's sound. Unless a picture follows, it counts those rows as text.
    pictures = [
        i
        for i, run in enumerate(runs)
        if run.features is not None and (run.offsets[:, 0] != run.offsets[:, 2]).any() and not run.with_sound
    ]
    talker_runs = [
        _text(run.tokens)[0] if run.with_sound and index > max(pictures, default=-1) else run
        for index, run in enumerate(runs)
    ]
    features = [run.features for run in runs if run.features is not None]
    return OmniPrompt(
        tokens=tokens.tolist(),
        positions=_positions(runs, np.ones(len(tokens), bool)),
        media_rows=np.flatnonzero(tokens < 0),
        features=np.concatenate(features) if features else np.zeros((0, 1, 1), np.float32),
        header=tokens[turn_starts[-1] :].tolist(),
        talker_rows=np.flatnonzero(for_talker),
        talker_positions=_positions(talker_runs, for_talker),
    )


def positions_between(known: np.ndarray, start: int, end: int) -> np.ndarray:
    """Rows start to end of the positions, which go on by one after the known ones."""
    beyond = np.arange(max(start, len(known)), end, dtype=np.float32) - (len(known) - 1)
    return np.concatenate(
        [known[start:end], (known[-1] if len(known) else np.full(3, -1, np.float32)) + beyond[:, None]]
    )


def step_positions(layout: Layout, prompts: Sequence[OmniPrompt]) -> np.ndarray:
    """`positions_between` for each span of a step, end to end. Only a span inside its prompt costs time of its own."""
    counts = np.diff(layout.offsets)
    beyond = layout.block_tables[0] - np.repeat([len(prompt.positions) - 1 for prompt in prompts], counts)
    positions = np.array([prompt.positions[-1] for prompt in prompts]).repeat(counts, 0)
    positions += beyond[:, None].astype(np.float32)
    for span, prompt, offset in zip(layout.spans, prompts, layout.offsets, strict=False):
        if span.start < len(prompt.positions):
            known = prompt.positions[span.start : span.end]
            positions[offset : offset + len(known)] = known
    return positions


def talker_context(prompt: OmniPrompt, hidden: np.ndarray) -> Chunk:
    tokens = np.maximum(np.array(prompt.tokens)[prompt.talker_rows], -1)
    return Chunk(
        "context",
        tokens=prompt.header,
        tensors={"tokens": tokens, "positions": prompt.talker_positions, "hidden": hidden},
    )
