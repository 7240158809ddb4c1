"""Small random Qwen3-Omni checkpoints in the published layout, and media to give them."""

import io
import json

import av
import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

from helpers import ROOT, encode_audio
from tiny_thinkers import randomize, write_thinker
from voxmesh.core.chunk import Chunk
from voxmesh.v1.types_pb2 import Media, Message, Part

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    "{% elif p.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)
SPECIAL = (
    "im_start im_end audio_start audio_end audio_pad vision_start vision_end image_pad video_pad "
    "tts_pad tts_bos tts_eos"
)
# The geometries differ in every size. The second accepts the hidden state of a layer that takes deepstack features.
GEOMETRIES = {
    "a": dict(
        width=32,
        talker=24,
        head=16,
        layers=3,
        accept=2,
        groups=4,
        codes=48,
        patch=4,
        mels=16,
        levels=[0],
        window=6,
        rates=[4, 3],
        ratios=[2],
    ),
    "b": dict(
        width=40,
        talker=32,
        head=12,
        layers=4,
        accept=1,
        groups=18,
        codes=20,
        patch=6,
        mels=24,
        levels=[0, 2],
        window=19,
        rates=[2, 5, 2],
        ratios=[2, 3],
    ),
}


def make_tokenizer(order):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    corpus = ["system", "user", "assistant", "what is this thing that you hear and see, my good friend"] * 9
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    )
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL.split()[::order]])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")


def make_config(g, tokenizer, talker):
    def token(name):
        return tokenizer.convert_tokens_to_ids(f"<|{name}|>")

    def decoder(width, layers, **more):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [g["head"] // 2 - 4, 2, 2]}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": g["head"]}
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": width + 8}
        return sizes | heads | {"max_position_embeddings": 2048, "rope_parameters": rope} | more

    media = {f"{name}_token_id": token(f"{name}_pad") for name in ("audio", "image", "video")}
    media |= {f"{name}_token_id": token(name) for name in ("audio_start", "audio_end", "vision_start", "vision_end")}
    media["position_id_per_seconds"] = 13 if g["patch"] == 4 else 5
    moe = {
        "num_experts": g["layers"] + 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": g["patch"] == 4,
    }
    plain_rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    control = dict(
        enumerate(["pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id"], g["codes"] + 5)
    )
    return Qwen3OmniMoeConfig(
        enable_audio_output=talker,
        **{f"{name}_token_id": token(name) for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")},
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(role) for role in ("system", "user", "assistant")},
        thinker_config=media
        | {
            "text_config": decoder(g["width"], g["layers"], vocab_size=len(tokenizer) + 5, **moe),
            "audio_config": dict(
                num_mel_bins=g["mels"],
                d_model=16,
                encoder_layers=2,
                encoder_attention_heads=2,
                encoder_ffn_dim=24,
                downsample_hidden_size=4,
                output_dim=g["width"],
                n_window=50,
                n_window_infer=100 * g["layers"] - 100,
            ),
            "vision_config": dict(
                depth=3,
                hidden_size=16,
                num_heads=2,
                intermediate_size=24,
                patch_size=g["patch"],
                out_hidden_size=g["width"],
                num_position_embeddings=25,
                deepstack_visual_indexes=g["levels"],
            ),
        },
        talker_config=media
        | {f"codec_{name}": code for code, name in control.items()}
        | {
            "accept_hidden_layer": g["accept"],
            "num_code_groups": g["groups"],
            "thinker_hidden_size": g["width"],
            "spatial_merge_size": 2,
            "speaker_id": {"chelsie": g["codes"] + 20, "ethan": g["codes"] + 21, "aiden": g["codes"] + 22},
            "text_config": decoder(
                g["talker"], 2, vocab_size=g["codes"] + 1024, shared_expert_intermediate_size=12, **moe
            ),
            "code_predictor_config": decoder(
                g["talker"], 1, vocab_size=g["codes"], num_code_groups=g["groups"], **plain_rope
            ),
        },
        code2wav_config=decoder(
            g["talker"],
            2,
            codebook_size=g["codes"],
            num_quantizers=g["groups"],
            sliding_window=g["window"],
            decoder_dim=24,
            upsample_rates=g["rates"],
            upsampling_ratios=g["ratios"],
            attention_bias=g["patch"] == 4,
            **plain_rope,
        ),
    )


def write_omni(folder, geometry, talker=True, endless=False, dtype=torch.float32):
    g = GEOMETRIES[geometry]
    tokenizer = make_tokenizer(1 if geometry == "a" else -1)
    config = make_config(g, tokenizer, talker)
    model = randomize(Qwen3OmniMoeForConditionalGeneration(config), seed=1)
    for name, parameter in model.named_parameters():
        if "embed" in name and parameter.ndim == 2:
            parameter.data *= 4
        elif name.endswith((".scale", ".gamma")):
            parameter.data += 0.7
        elif name.startswith("code2wav.decoder") and parameter.ndim == 3:
            parameter.data *= 1 / 32 if parameter.shape[0] == 1 else 0.5  # loud, but seldom clipped
    # A reply that spelled a media token would be read as media by transformers.
    model.thinker.lm_head.weight.data[[i for i in tokenizer.added_tokens_decoder if i != config.im_end_token_id]] = 0
    if talker:
        model.talker.codec_head.weight.data[config.talker_config.codec_eos_token_id] *= (
            0 if endless or geometry == "a" else 0.75
        )
    model.to(dtype).save_pretrained(folder, max_shard_size="300KB")
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    token_pixels = (2 * g["patch"]) ** 2
    preprocessor = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": g["mels"],
        "sampling_rate": 16000,
        "n_samples": 4800000,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": g["patch"],
        "merge_size": 2,
        "temporal_patch_size": 2,
        "min_pixels": 2 * token_pixels,
        "max_pixels": 24 * token_pixels,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def write_chat_model(folder, architecture, **changes):
    """A cascade's thinker with this tokenizer, so that nothing is downloaded."""
    tokenizer = make_tokenizer(1)
    tokenizer.chat_template = TEMPLATE
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return write_thinker(folder, architecture, tokenizer, **sizes | changes)


def write_shallow(folder, layers):
    """The config alone, for random weights: the published one, with only a few layers in each decoder."""
    config = json.loads((ROOT / "benchmarks/qwen3-omni-30b/config.json").read_text())
    talker = config["talker_config"]
    decoders = [config["thinker_config"]["text_config"], talker["text_config"], config["code2wav_config"]]
    for decoder in [*decoders, talker["code_predictor_config"]]:
        decoder["num_hidden_layers"] = layers
        decoder.pop("layer_types", None)
    talker["accept_hidden_layer"] = layers
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def text(words):
    """Each of these makes a part for the reference and the same part for the mesh."""
    return {"type": "text", "text": words}, Part(text=words)


def noise(seconds, seed):
    rng, count = np.random.default_rng(seed), int(seconds * 16000)
    return (0.2 * rng.standard_normal(count) * np.sin(np.arange(count) / (300 + 50 * seed))).astype(np.float32)


def sound(seconds, seed=0):
    samples = noise(seconds, seed)
    file = encode_audio(samples, 16000, codec="pcm_f32le")
    return {"type": "audio", "audio": samples}, Part(media=Media(kind="audio", file=file))


def picture(width, height, seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def image(width, height, seed=0):
    picture(width, height, seed).save(file := io.BytesIO(), "PNG")
    return {"type": "image", "image": picture(width, height, seed)}, Part(
        media=Media(kind="image", file=file.getvalue())
    )


def video(geometry, frames, sound_seconds=0, seed=0):
    """Lossless, at 4 frames a second, of which the model sees every second one."""
    pictures, file = [picture(50, 34, 100 * seed + index) for index in range(frames)], io.BytesIO()
    pixels = 24 * (2 * GEOMETRIES[geometry]["patch"]) ** 2
    part = {"type": "video", "video": pictures[::2], "size": {"shortest_edge": pixels, "longest_edge": pixels}}
    with av.open(file, "w", format="matroska") as output:
        track = output.add_stream("ffv1", 4, width=50, height=34, pix_fmt="bgr0")
        if sound_seconds:
            part["audio"], audio = (noise(sound_seconds, seed), output.add_stream("pcm_f32le", 16000, layout="mono"))
            frame = av.AudioFrame.from_ndarray(part["audio"][None], "flt", "mono")
            frame.sample_rate = 16000
            output.mux(audio.encode(frame))
        for frame in [*map(av.VideoFrame.from_image, pictures), None]:
            output.mux(track.encode(frame))
    return part, Part(media=Media(kind="video_with_audio" if sound_seconds else "video", file=file.getvalue()))


def conversation(*turns):
    """Turns are (role, part, ...). Returns them for the reference, and for the mesh."""
    return (
        [{"role": role, "content": [part[0] for part in parts]} for role, *parts in turns],
        [Message(role=role, parts=[part[1] for part in parts]) for role, *parts in turns],
    )


def request(*parts):
    """One user turn: for the reference, and as the encoder's input."""
    turns, messages = conversation(("user", *parts))
    media = [part.media for _, part in parts if part.HasField("media")]
    files = [Chunk(item.kind, tensors={"file": np.frombuffer(item.file, np.uint8)}) for item in media]
    return turns, [Chunk("prompt", messages=messages), *files]


def random_codes(config, frames, seed=0):
    wav = config.code2wav_config
    return torch.randint(wav.codebook_size, (frames, wav.num_quantizers), generator=torch.Generator().manual_seed(seed))
