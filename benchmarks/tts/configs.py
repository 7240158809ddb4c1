"""Writing everything of a Qwen3-TTS checkpoint but its weights, in the published layout."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

SPECIAL_TOKENS = {
    "im_start": "<|im_start|>",
    "im_end": "<|im_end|>",
    "tts_pad": "<tts_pad>",
    "tts_bos": "<tts_text_bos>",
    "tts_eos": "<tts_text_eod>",
}
CONTROL_CODES = "pad_id bos_id eos_token_id think_id nothink_id think_bos_id think_eos_id"
LANGUAGES = "chinese english german french sichuan_dialect"
DIALECTS = {"serena": False, "ryan": False, "eric": "sichuan_dialect"}
SENTENCES = Path(__file__).parents[1] / "speech/sentences.txt"


def transformer(width: int, mlp: int, layers: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "attention_bias": False,
    }


@dataclass
class Sizes:
    """The defaults are the published 0.6B's."""

    name: str = "0b6"
    talker: dict[str, Any] = field(default_factory=lambda: transformer(1024, 3072, 28, 16, 8, 128))
    predictor: dict[str, Any] = field(default_factory=lambda: transformer(1024, 3072, 5, 16, 8, 128))
    text_vocabulary: int = 151_936
    text_width: int = 2048
    codebooks: int = 16
    codebook_size: int = 2048
    decoder: dict[str, Any] = field(default_factory=lambda: transformer(512, 1024, 8, 16, 16, 64))
    decoder_window: int = 72
    waveform_width: int = 1536
    encoder: dict[str, Any] = field(default_factory=lambda: transformer(512, 2048, 8, 8, 8, 64))
    speaker_encoder: dict[str, Any] = field(default_factory=dict)


PUBLISHED = {"0.6B": Sizes(), "1.7B": Sizes("1b7", transformer(2048, 6144, 28, 16, 8, 128))}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1))


def write_tokenizer(folder: Path, vocabulary: int) -> dict[str, int]:
    """Return the ids that config.json names. Like the published checkpoints, this has no tokenizer.json."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = vocabulary - len(SPECIAL_TOKENS) - 1  # The tokenizer's class adds an unknown token.
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*["assistant", "user"] * 1000, SENTENCES.read_text()], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.model.save(str(folder))
    ids = {name: index for index, name in enumerate(SPECIAL_TOKENS, tokenizer.get_vocab_size())}
    added = {ids[name]: {"content": token, "special": True} for name, token in SPECIAL_TOKENS.items()}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added})
    ids["assistant"] = tokenizer.token_to_id("assistant")
    return {f"{name}_token_id": index for name, index in ids.items()}


def talker_config(sizes: Sizes, kind: str) -> dict[str, Any]:
    common = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6, "num_code_groups": sizes.codebooks}
    common["max_position_embeddings"] = 32_768
    codes = iter(range(sizes.codebook_size, sizes.codebook_size + 1024))
    dialects = DIALECTS if kind == "custom_voice" else {}
    pairs = sizes.talker["head_dim"] // 2
    section = pairs * 5 // 16
    return {
        **sizes.talker,
        **common,
        **{f"codec_{name}": next(codes) for name in CONTROL_CODES.split()},
        "vocab_size": sizes.codebook_size + 1024,
        "text_vocab_size": sizes.text_vocabulary,
        "text_hidden_size": sizes.text_width,
        "rope_scaling": {
            "rope_type": "default",
            "interleaved": True,
            "mrope_section": [pairs - 2 * section, section, section],
        },
        "codec_language_id": {name: next(codes) for name in LANGUAGES.split()},
        "spk_id": {name: next(codes) for name in dialects},
        "spk_is_dialect": dialects,
        "code_predictor_config": sizes.predictor | common | {"vocab_size": sizes.codebook_size},
    }


def codec_config(sizes: Sizes) -> dict[str, Any]:
    common = {"codebook_size": sizes.codebook_size, "rope_theta": 10_000, "max_position_embeddings": 8000}
    decoder_width = sizes.decoder["hidden_size"]
    encoder_width = sizes.encoder["hidden_size"]
    return {
        "model_type": "qwen3_tts_tokenizer_12hz",
        "encoder_valid_num_quantizers": sizes.codebooks,
        "decoder_config": {
            **sizes.decoder,
            **common,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "sliding_window": sizes.decoder_window,
            "num_quantizers": sizes.codebooks,
            "codebook_dim": decoder_width,
            "latent_dim": 2 * decoder_width,
            "decoder_dim": sizes.waveform_width,
            "upsampling_ratios": [2, 2],
            "upsample_rates": [8, 5, 4, 3],
        },
        "encoder_config": {
            **sizes.encoder,
            **common,
            "norm_eps": 1e-5,
            "sliding_window": 250,
            "num_quantizers": 2 * sizes.codebooks,
            "num_semantic_quantizers": 1,
            "codebook_dim": encoder_width // 2,
            "vector_quantization_hidden_dimension": encoder_width // 2,
            "upsample_groups": encoder_width,
            "num_filters": encoder_width // 8,
            "upsampling_ratios": [8, 6, 5, 4],
            "kernel_size": 7,
            "last_kernel_size": 3,
            "residual_kernel_size": 3,
            "num_residual_layers": 1,
            "dilation_growth_rate": 2,
            "compress": 2,
        },
    }


def write_configs(folder: Path, sizes: Sizes, kind: str) -> Path:
    """`kind` is base, custom_voice or voice_design. With --random-weights, the mesh serves the folder as it is."""
    config = {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": sizes.name,
        "tts_model_type": kind,
        **write_tokenizer(folder, sizes.text_vocabulary),
        "talker_config": talker_config(sizes, kind),
    }
    if kind == "base":
        config["speaker_encoder_config"] = sizes.speaker_encoder | {"enc_dim": sizes.talker["hidden_size"]}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.9, "repetition_penalty": 1.05})
    write_json(folder / "speech_tokenizer/config.json", codec_config(sizes))
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": 24_000}
    write_json(folder / "speech_tokenizer/preprocessor_config.json", extractor)
    return folder
