"""A chat model whose prompt holds rows from towers, in place of its placeholder tokens."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch import Tensor

from voxmesh.chat.template import NO_OPTIONS, make_turn
from voxmesh.chat.turns import Turn
from voxmesh.core.chunk import Chunk
from voxmesh.engine.chat_model import ChatModel, packed_tokens
from voxmesh.engine.language_model import DeviceTokens, LanguageModel, Prompt
from voxmesh.errors import InvalidInput
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.transfer import upload
from voxmesh.v1.types_pb2 import Message, Options


@dataclass
class MediaPrompt(Prompt):
    """A media row's token is a negative hash of its content, so that the prefix cache tells media apart."""

    media_rows: np.ndarray  # These are the indices of the negative tokens.
    features: np.ndarray  # Each media row has one entry.


def step_features(layout: Layout, prompts: Sequence[Prompt]) -> np.ndarray:
    """Return the features of a step's media rows, in order. The step must have at least one."""
    features = []
    for span, prompt in zip(layout.spans, prompts, strict=True):
        assert isinstance(prompt, MediaPrompt)
        first, last = np.searchsorted(prompt.media_rows, [span.start, span.end])
        if last > first:
            features.append(prompt.features[first:last])
    return np.concatenate(features)


def media_token(*arrays: np.ndarray) -> int:
    digest = hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=7).digest()
    return -1 - int.from_bytes(digest)


def typed_turns(messages: Sequence[Message], media: Sequence[Chunk]) -> list[Turn]:
    """Return the turns for the chat template, with a typed part for each media item. A transcript becomes text."""
    chunks = iter(media)
    turns = []
    for message in messages:
        items = [next(chunks) if part.HasField("media") else Chunk("text", part.text) for part in message.parts]
        parts: list[dict[str, str]] = []
        for is_text, group in groupby(items, lambda item: item.kind in ("text", "transcript")):
            if is_text:  # Adjacent texts become one part, or two could spell a control token between them.
                texts = list(group)
                gap = "\n" if any(item.kind == "transcript" for item in texts) else ""
                parts.append({"type": "text", "text": gap.join(item.text for item in texts)})
            else:
                kinds = (item.kind.partition("_")[0] for item in group)
                parts += [{"type": kind, kind: ""} for kind in kinds]
        is_plain = all(part["type"] == "text" for part in parts)
        turns.append(make_turn(message, "".join(part["text"] for part in parts) if is_plain else parts))
    return turns


def placeholder_indices(tokens: Sequence[int], placeholders: Sequence[int], num_media: int) -> list[int]:
    indices = [index for index, token in enumerate(tokens) if token in placeholders]
    if len(indices) != num_media:
        raise InvalidInput(f"the model's chat template has a place for {len(indices)} of the {num_media} media parts")
    return indices


class MediaChat(LanguageModel):
    """A language model whose prompts are `MediaPrompt`s."""

    placeholders: Sequence[int]  # The template writes one of these tokens for each kind of media.
    # This takes a media item and its index in the prompt. It returns the item's tokens, with a placeholder for each of
    # its rows, and those rows as [rows, width].
    lay_out: Callable[[Chunk, int], tuple[list[int], np.ndarray]]

    def prompt(self, messages: Sequence[Message], media: Sequence[Chunk], options: Options = NO_OPTIONS) -> MediaPrompt:
        rendered = self.template.encode(typed_turns(messages, media), options)
        embedded = [chunk for chunk in media if chunk.kind != "transcript"]
        tokens: list[int] = []
        features = []
        start = 0
        for index, placeholder in enumerate(placeholder_indices(rendered, self.placeholders, len(embedded))):
            item_tokens, rows = self.lay_out(embedded[index], index)
            row_token = media_token(rows)
            tokens += rendered[start:placeholder]
            tokens += [row_token if token in self.placeholders else token for token in item_tokens]
            features.append(rows)
            start = placeholder + 1
        tokens += rendered[start:]
        media_rows = np.flatnonzero(np.array(tokens) < 0)
        return MediaPrompt(tokens, media_rows, np.concatenate(features) if features else np.zeros((0, 0), np.float32))


class TowerChatModel(MediaChat, ChatModel):
    def hidden_states(
        self, layout: Layout, prompts: Sequence[Prompt], device_tokens: DeviceTokens | None = None
    ) -> Tensor:
        tokens = packed_tokens(layout.spans)
        x = self.embed(np.maximum(tokens, 0), layout, device_tokens)
        if len(rows := np.flatnonzero(tokens < 0)):
            x[upload(rows, x.device)] = upload(step_features(layout, prompts), x.device).to(x)
        return self.decoder(x, layout)
