"""The tensors that pass between Qwen3-Omni's stages. Every size comes from the checkpoint's config."""

from typing import Any

from voxmesh.core.schema import NO_TENSORS, Dim, Field, Schema


def embeddings(config: Any) -> dict[str, Schema]:
    """The encoder sends these to the thinker. Clients may send the same."""
    text = config.thinker_config.text_config
    vision = config.thinker_config.vision_config
    width = Dim("width", text.hidden_size)
    levels = Dim("levels", len(vision.deepstack_visual_indexes), min=0)
    tokens, steps, rows, columns = (
        Dim(name, dynamic=True, max=text.max_position_embeddings) for name in ("tokens", "steps", "rows", "columns")
    )
    sound = Field("float32", tokens, width)
    video = {
        "embeddings": Field("float32", steps, rows, columns, width),
        "deepstack": Field("float32", levels, steps, rows, columns, width),
        "step_seconds": Field("float32"),
    }
    return {
        "audio_embeddings": Schema(embeddings=sound),
        "image_embeddings": Schema(
            embeddings=Field("float32", rows, columns, width), deepstack=Field("float32", levels, rows, columns, width)
        ),
        "video_embeddings": Schema(**video),
        "video_with_audio_embeddings": Schema(**video, sound=sound),
    }


def reply(config: Any) -> dict[str, Schema]:
    """The thinker sends the talker a context, and then the reply's tokens.

    The context's tensors hold the user turns, where a token of -1 takes the next row of `hidden`. The context chunk's
    `tokens` are the start of the assistant's turn.
    """
    text = config.thinker_config.text_config
    rows = Dim("rows", dynamic=True, min=0)
    context = Schema(
        tokens=Field("int64", rows, values=range(-1, text.vocab_size)),
        positions=Field("float32", rows, Dim("axes", 3)),
        hidden=Field("float32", Dim("media_rows", dynamic=True, min=0), Dim("width", text.hidden_size)),
    )
    return {"context": context, "tokens": NO_TENSORS}
