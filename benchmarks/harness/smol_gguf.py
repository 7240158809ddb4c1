"""The default thinker's weights and tokenizer as a file for llama.cpp."""

import json
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from voxmesh.core.settings import Settings

MODEL = Settings().thinker
CONFIG = AutoConfig.from_pretrained(MODEL)
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)
TENSORS = load_file(hf_hub_download(MODEL, "model.safetensors"))


def write_gguf(path: Path, kind: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    layers = CONFIG.num_hidden_layers
    merges = json.loads(TOKENIZER.backend_tokenizer.to_str())["model"]["merges"]
    for name, value in {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": TOKENIZER.convert_ids_to_tokens(range(CONFIG.vocab_size)),
        "token_types": [
            gguf.TokenType.CONTROL if token in TOKENIZER.added_tokens_decoder else gguf.TokenType.NORMAL
            for token in range(CONFIG.vocab_size)
        ],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": TOKENIZER.bos_token_id,
        "eos_token_id": TOKENIZER.eos_token_id,
        "add_bos_token": False,
        "chat_template": TOKENIZER.chat_template,
        "vocab_size": CONFIG.vocab_size,
        "block_count": layers,
        "context_length": CONFIG.max_position_embeddings,
        "embedding_length": CONFIG.hidden_size,
        "feed_forward_length": CONFIG.intermediate_size,
        "head_count": CONFIG.num_attention_heads,
        "head_count_kv": CONFIG.num_key_value_heads,
        "layer_norm_rms_eps": CONFIG.rms_norm_eps,
        "rope_freq_base": CONFIG.rope_parameters["rope_theta"],
    }.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, tensor in TENSORS.items():
        if "q_proj" in name or "k_proj" in name:  # RoPE pairs neighbours in llama.cpp, and halves in transformers.
            tensor = tensor.unflatten(0, (-1, 2, CONFIG.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        data = gguf.quants.quantize(tensor.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
