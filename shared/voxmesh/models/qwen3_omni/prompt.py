"""A prompt's rows: tokens with media spliced in, and their positions in time, height and width."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from voxmesh.chat.template import NO_OPTIONS, Template
from voxmesh.core.chunk import Chunk
from voxmesh.engine.tower_chat import MediaPrompt, media_token, placeholder_indices, typed_turns
from voxmesh.errors import InvalidInput
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.transfer import DeviceRows
from voxmesh.v1.types_pb2 import Message, Options


@dataclass
class OmniPrompt(MediaPrompt):
    """`features` is [media rows, 1 + deepstack levels, width]."""

    positions: np.ndarray  # [tokens, 3]
    talker_rows: np.ndarray  # These are the indices of the user turns' rows.
    talker_positions: np.ndarray
    header: list[int]  # These tokens start the assistant's turn.


@dataclass
class RowGroup:
    """Consecutive rows. Each lies at `offsets` from the group's position, and the next group starts `length` later."""

    tokens: list[int]
    offsets: np.ndarray
    length: float
    features: np.ndarray | None = None
    is_video_with_audio: bool = False


def _sequential_positions(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32)[:, None].repeat(3, 1)


def _text_group(tokens: list[int]) -> RowGroup:
    return RowGroup(tokens, _sequential_positions(len(tokens)), len(tokens))


def _media_groups(chunk: Chunk, config: Any) -> list[RowGroup]:
    tensors = chunk.tensors
    depth = 1 + len(config.vision_config.deepstack_visual_indexes)
    parts = []  # Each part is a pair of offsets and features.
    if "deepstack" in tensors:
        levels = np.concatenate([tensors["embeddings"][None], tensors["deepstack"]])
        offsets = np.indices((1, *levels.shape[1:-1])[-3:], np.float32).reshape(3, -1).T
        offsets[:, 0] = offsets[:, 0] * tensors.get("step_seconds", 0) * config.position_id_per_seconds
        if not 0 <= offsets[-1, 0] < 2**24:
            raise InvalidInput("field 'step_seconds' is negative or too large")
        parts.append((offsets, levels.reshape(depth, len(offsets), -1).swapaxes(0, 1)))
    sound = tensors.get("sound") if parts else tensors["embeddings"]
    if sound is not None:
        parts.append((_sequential_positions(len(sound)), np.pad(sound[:, None], ((0, 0), (0, depth - 1), (0, 0)))))
    offsets, features = map(np.concatenate, zip(*parts, strict=True))
    tail = offsets
    is_video_with_audio = len(parts) == 2
    if is_video_with_audio:  # Video and audio rows interleave by time. The longer of the two sets the next position.
        order = np.argsort(offsets[:, 0], kind="stable")
        is_audio = order >= len(parts[0][0])
        offsets = offsets[order]
        features = features[order]
        tail = offsets[np.flatnonzero(is_audio != is_audio[-1])[-1] + 1 :]
    tokens = [media_token(offsets, features)] * len(offsets)
    group = RowGroup(tokens, offsets, tail.max() + 1, features, is_video_with_audio)
    if is_video_with_audio:
        return [_text_group([config.audio_start_token_id]), group, _text_group([config.audio_end_token_id])]
    return [group]


def _positions(groups: Sequence[RowGroup], kept: np.ndarray) -> np.ndarray:
    """Return the positions of the kept rows, as if the others were absent. A media item is kept or dropped whole."""
    if all(group.features is None for group in groups):
        return _sequential_positions(int(kept.sum()))
    # Each text row advances the position by one. A media item advances it by its length, at its last row.
    steps = [
        np.ones(len(group.tokens)) if group.features is None else np.pad([group.length], (len(group.tokens) - 1, 0))
        for group in groups
    ]
    offsets = np.concatenate([group.offsets * (group.features is not None) for group in groups])
    advance = np.concatenate(steps)[kept]
    return ((advance.cumsum() - advance)[:, None] + offsets[kept]).astype(np.float32)


def build_prompt(
    template: Template, config: Any, messages: Sequence[Message], media: Sequence[Chunk], options: Options = NO_OPTIONS
) -> OmniPrompt:
    thinker = config.thinker_config
    rendered = template.encode(typed_turns(messages, media), options)
    placeholders = (thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id)
    indices = placeholder_indices(rendered, placeholders, len(media))
    groups = []
    for start, end, chunk in zip([-1, *indices], [*indices, len(rendered)], [*media, None], strict=True):
        groups.append(_text_group(rendered[start + 1 : end]))
        if chunk:
            groups += _media_groups(chunk, thinker)
    tokens = np.array([token for group in groups for token in group.tokens])
    turn_starts = np.maximum.accumulate(np.where(tokens == config.im_start_token_id, np.arange(len(tokens)), 0))
    for_talker = tokens[np.minimum(turn_starts + 1, len(tokens) - 1)] == config.user_token_id
    # transformers' talker is not told of a video's sound. Unless a picture follows, it counts those rows as text.
    pictures = [
        index
        for index, group in enumerate(groups)
        if group.features is not None
        and (group.offsets[:, 0] != group.offsets[:, 2]).any()
        and not group.is_video_with_audio
    ]
    talker_groups = [
        _text_group(group.tokens) if group.is_video_with_audio and index > max(pictures, default=-1) else group
        for index, group in enumerate(groups)
    ]
    features = [group.features for group in groups if group.features is not None]
    return OmniPrompt(
        tokens=tokens.tolist(),
        positions=_positions(groups, np.ones(len(tokens), bool)),
        media_rows=np.flatnonzero(tokens < 0),
        features=np.concatenate(features) if features else np.zeros((0, 1, 1), np.float32),
        header=tokens[turn_starts[-1] :].tolist(),
        talker_rows=np.flatnonzero(for_talker),
        talker_positions=_positions(talker_groups, for_talker),
    )


def step_positions(layout: Layout, prompts: Sequence[OmniPrompt]) -> np.ndarray:
    """Return the positions of a step's tokens. Past its prompt's end, a sequence's positions rise by one a token."""
    counts = np.diff(layout.offsets)
    beyond = layout.block_tables[0] - np.repeat([len(prompt.positions) - 1 for prompt in prompts], counts)
    positions = np.array([prompt.positions[-1] for prompt in prompts]).repeat(counts, 0)
    positions += beyond[:, None].astype(np.float32)
    for span, prompt, offset in zip(layout.spans, prompts, layout.offsets, strict=False):
        if span.start < len(prompt.positions):
            known = prompt.positions[span.start : span.end]
            positions[offset : offset + len(known)] = known
    return positions


def prefix_digests(prompt: OmniPrompt, rows: np.ndarray) -> np.ndarray:
    """For each of these media rows, hash the prompt up to the end of its media item, which fixes its hidden state."""
    tokens = np.array(prompt.tokens)
    hasher = hashlib.blake2b(digest_size=8)
    digests = []
    hashed_until = 0
    for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
        hasher.update(tokens[hashed_until : run[-1] + 1].tobytes())
        hashed_until = run[-1] + 1
        digests.append(hasher.digest() * len(run))
    return np.frombuffer(b"".join(digests), np.int64)


def talker_context(prompt: OmniPrompt, hidden: np.ndarray | DeviceRows) -> Chunk:
    tokens = np.maximum(np.array(prompt.tokens)[prompt.talker_rows], -1)
    return Chunk(
        "context",
        tokens=prompt.header,
        tensors={"tokens": tokens, "positions": prompt.talker_positions, "hidden": cast(np.ndarray, hidden)},
    )
