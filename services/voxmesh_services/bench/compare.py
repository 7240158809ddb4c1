"""`voxmesh compare`: one request through transformers, and then through a mesh."""

import gc
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from voxmesh.client import Client
from voxmesh.core.settings import Settings
from voxmesh.media.audio import decode_audio
from voxmesh.media.pictures import decode_image
from voxmesh.models.qwen3_omni.reference import Reference
from voxmesh_services.launch.launcher import Launcher

TOLERANCE = 1e-4


def compare_with_transformers(
    settings: Settings, text: str, audio: Path | None, image: Path | None, max_tokens: int, max_frames: int
) -> bool:
    reference = Reference(settings.model, settings.device, getattr(torch, settings.dtype))
    parts: list[Any] = []
    if audio:
        parts.append({"type": "audio", "audio": decode_audio(audio.read_bytes(), reference.sample_rate)})
    if image:
        parts.append({"type": "image", "image": decode_image(image.read_bytes())})
    content = [*parts, {"type": "text", "text": text}] if parts else text
    expected = reference.reply([{"role": "user", "content": content}], max_tokens, max_frames)
    del reference  # The reference and the mesh then need not fit in memory together.
    gc.collect()
    torch.cuda.empty_cache()
    with Launcher(settings) as mesh, Client(mesh.grpc_address) as client:
        options = {
            "temperature": 0,
            "repetition_penalty": 1,
            "talker": {"temperature": 0},
            "text_only": expected.audio is None,
        }
        events = list(
            client.chat(text, audio=audio, image=image, max_tokens=max_tokens, max_frames=max_frames, **options)
        )
    tokens = [token for event in events for token in event.tokens]
    click.echo("".join(event.text for event in events))
    equal = tokens == expected.tokens
    click.echo(f"tokens: {len(tokens)}, equal" if equal else f"tokens differ: {tokens}, transformers {expected.tokens}")
    if expected.audio is None:
        return equal
    samples = np.frombuffer(b"".join(event.audio for event in events), "<i2") / 32767
    if len(samples) != len(expected.audio):
        click.echo(f"audio differs: {len(samples)} samples, transformers {len(expected.audio)}")
        return False
    difference = np.abs(samples - expected.audio).max(initial=0)
    click.echo(f"audio: {len(samples)} samples, largest difference {difference:.1e}")
    return equal and difference <= TOLERANCE
