"""Law 2 through five real processes, on real weights in float32."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import SMOL, VOICES, assert_idle, assert_same_audio, audio_of, stage_status
from templates import smol_tokenizer
from tiny_thinkers import reference_tokens
from voxmesh import AsyncClient

TOPICS = ["rain", "the moon", "tea", "why cats purr so loudly at night", "jazz", "glass", "bees", "Rome", "2 + 2"]
TEXTS = [f"Tell me about {topic}." for topic in TOPICS]


@pytest.fixture
def mesh(exact_mesh):
    return exact_mesh


async def test_text_equals_transformers_and_speech_its_solo_run_among_eight_others(mesh):
    async with AsyncClient(mesh.grpc_address) as client:

        async def ask(index, delay=0):
            await asyncio.sleep(delay)
            options = {"temperature": 0, "max_tokens": 14, "seed": index, "voice": VOICES[index % 2]}
            return [event async for event in client.chat(TEXTS[index], **options)]

        together = await asyncio.gather(*(ask(index, index * 0.05) for index in range(9)))
        alone = [await ask(index) for index in range(9)]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        smol_tokenizer(),
    )
    for text, crowded, solo in zip(TEXTS, together, alone, strict=True):
        expected = reference_tokens(model, tokenizer, text, 14)
        for events in (crowded, solo):
            assert [token for event in events for token in event.tokens] == expected
            assert "".join(event.text for event in events) == tokenizer.decode(expected, skip_special_tokens=True)
        assert_same_audio(audio_of(crowded), audio_of(solo))
    assert stage_status(mesh)["thinker"].largest_batch >= 5
    assert_idle(mesh)
