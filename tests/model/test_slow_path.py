"""Architectures that our decoder lacks, through transformers' own forward. The weights are small and random."""

import asyncio
import gc

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from helpers import chain, eventually, prompt
from templates import smol_tokenizer
from tiny_thinkers import randomize, reference_tokens
from voxmesh.client import make_options
from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError
from voxmesh.registry.loading import load_worker

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
ARCHITECTURES = {
    "gpt2": {"n_head": 4, "n_positions": 256},
    "gemma3_text": {
        **HEADS,
        "head_dim": 8,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mamba": {"state_size": 4},
    "llama": {**HEADS, "hidden_act": "gelu"},
}
TEXTS = ["Hi", "what is this " * 9, "Hi", "and what is that " * 14]


def write_model(folder, architecture):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 49152, "eos_token_id": 2, "bos_token_id": 1}
    config = AutoConfig.for_model(architecture, **sizes, **ARCHITECTURES[architecture], tie_word_embeddings=False)
    model = randomize(AutoModelForCausalLM.from_config(config))
    tokenizer = smol_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def thinker_of(folder, **settings):
    return load_worker("thinker", Settings(thinker=str(folder), device="cpu", dtype="float32", **settings))[0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_batched_chunked_preempted_and_resumed_replies_equal_generate(tmp_path, caplog, architecture):
    model, tokenizer = write_model(tmp_path, architecture)
    expected = [reference_tokens(model, tokenizer, text, 30) for text in TEXTS]
    assert len(set(expected[0])) > 5 and expected[0] != expected[1]
    thinker = thinker_of(tmp_path, max_batch_tokens=17, kv_cache_tokens=144)
    assert "takes the slow path" in caplog.text

    async def tokens(text, **options):
        chunks, finish = await stage.run([prompt(text)], make_options(max_tokens=30, **options))
        assert finish.usage.cached_tokens == 0
        return [token for chunk in chunks for token in chunk.tokens]

    def holds_no_state():
        gc.collect()
        return not thinker._model._states

    async with chain(thinker) as stage:
        assert await asyncio.gather(*map(tokens, TEXTS)) == expected
        assert await tokens(TEXTS[1], forced_tokens=expected[1][:11]) == expected[1]
        assert stage.actors[0].steps.largest_batch > 1 and thinker.gauges()["preemptions"]
        await stage.idle()
    await eventually(holds_no_state)  # law 4; the compute thread may still be returning from its last step


def test_what_the_slow_path_cannot_do_is_named(tmp_path):
    write_model(tmp_path, "gpt2")
    with pytest.raises(StartupError, match=r"--speculate mtp does not work for .* lacks the architecture 'gpt2'"):
        thinker_of(tmp_path, speculate="mtp")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del tensors["transformer.ln_f.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks the tensor transformer\.ln_f\.bias"):
        thinker_of(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(StartupError, match="'vit', which is no causal language model"):
        thinker_of(tmp_path)
