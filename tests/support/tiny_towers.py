"""Small random tower-and-decoder checkpoints, saved by transformers with their processors."""

import io
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, trainers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.minicpmv4_6.image_processing_pil_minicpmv4_6 import MiniCPMV4_6ImageProcessorPil
from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil

import tiny_qwen3_5
from helpers import encode_audio
from templates import smol_tokenizer
from tiny_thinkers import randomize
from voxmesh.media.audio import decode_audio
from voxmesh.weights.checkpoint import Checkpoint

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 1024}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 49280, "eos_token_id": 2}
WINDOW_SECONDS = 2


def _audio_parts(*special_tokens):
    tokenizer = smol_tokenizer()
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    extractor = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=WINDOW_SECONDS)
    return extractor, tokenizer, tokenizer.convert_tokens_to_ids(special_tokens[0])


def _qwen2_audio():
    extractor, tokenizer, token = _audio_parts("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    tower = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
    tower |= {"num_mel_bins": 16, "max_source_positions": 50 * WINDOW_SECONDS}
    config = hf.Qwen2AudioConfig(
        audio_config=tower, text_config=TEXT | {"model_type": "qwen2"}, audio_token_index=token
    )
    return hf.Qwen2AudioForConditionalGeneration(config), hf.Qwen2AudioProcessor(extractor, tokenizer)


def _audioflamingo3():
    extractor, tokenizer, token = _audio_parts("<sound>")
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    tower |= {"num_mel_bins": 16, "max_source_positions": 50 * WINDOW_SECONDS}
    text = TEXT | {"model_type": "qwen2"}
    config = hf.AudioFlamingo3Config(audio_config=tower, text_config=text, audio_token_id=token)
    processor = hf.AudioFlamingo3Processor(extractor, tokenizer, _parts_template(audio="<sound>"))
    return hf.AudioFlamingo3ForConditionalGeneration(config), processor


def smolvlm_processor(**sizes):
    checkpoint = Checkpoint(SMOL_VLM)
    rows = sizes.pop("rows", 64)
    pictures = Idefics3ImageProcessorPil.from_dict(checkpoint.json("preprocessor_config.json") | sizes)
    template = checkpoint.json("chat_template.json")["chat_template"]
    return hf.Idefics3Processor(pictures, hf.AutoTokenizer.from_pretrained(checkpoint.folder), rows, template)


def _idefics3():
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    tower |= {"image_size": 32, "patch_size": 8}
    text = TEXT | {"model_type": "llama", "pad_token_id": 2}
    config = hf.Idefics3Config(
        vision_config=tower, text_config=text, image_token_id=49190, scale_factor=2, pad_token_id=2
    )
    processor = smolvlm_processor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32}, rows=4)
    return hf.Idefics3ForConditionalGeneration(config), processor


def _parts_template(**placeholders):
    """Like several published templates, this one takes a message's content only as a list of parts."""
    branches = "".join(f"{{% elif part.type == '{kind}' %}}{token}" for kind, token in placeholders.items())
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}" + branches + "{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )


def _minicpm_v():
    names = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for name in ("image", "slice", "image_id"):
        names |= {f"{name}_start_token": f"<{name}>", f"{name}_end_token": f"</{name}>"}
    tokenizer = smol_tokenizer(extra_special_tokens=names)
    tokenizer.chat_template = _parts_template(image="<|image_pad|>\n")
    tower = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 40}
    text = tiny_qwen3_5.TEXT | tiny_qwen3_5.FAMILIES["Qwen3_5"] | {"vocab_size": 49280, "eos_token_id": 2}
    config = hf.MiniCPMV4_6Config(
        vision_config=tower | {"image_size": 40, "patch_size": 4},
        text_config=text | {"model_type": "qwen3_5_text"},
        insert_layer_id=1,
        image_token_id=tokenizer.image_token_id,
    )
    pictures = MiniCPMV4_6ImageProcessorPil(scale_resolution=48, patch_size=4)
    videos = SimpleNamespace(slice_mode=False, downsample_mode="16x")  # the real one needs torchvision
    with patch.object(hf.MiniCPMV4_6Processor, "check_argument_for_proper_class"):
        processor = hf.MiniCPMV4_6Processor(pictures, videos, tokenizer, tokenizer.chat_template)
    processor.save_pretrained = lambda folder: [part.save_pretrained(folder) for part in (pictures, tokenizer)]
    return hf.MiniCPMV4_6ForConditionalGeneration(config), processor


def _gemma3n():
    """As in the published tokenizer, line breaks merge, and the towers' markers come last."""
    words = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(special_tokens=["<pad>", "<|im_end|>", "<|im_start|>", "<boi>", "<boa>"])
    words.train_from_iterator(["\n\n\n", "\n\n", "\n\n\n\n", *map(chr, range(32, 127))], trainer)
    offset = words.get_vocab_size()
    words.add_special_tokens(["<eoi>", "<image_soft_token>", "<eoa>", "<audio_soft_token>", "<unused>"])
    names = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "boa", "eoa")}
    names |= {f"{kind}_token": f"<{kind}_soft_token>" for kind in ("image", "audio")}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|im_end|>", extra_special_tokens=names)
    text = {"vocab_size": offset + 5, "vocab_size_per_layer_input": offset, "hidden_size_per_layer_input": 8}
    text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "laurel_rank": 4, "sliding_window": 40}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "eos_token_id": 1}
    audio = {"vocab_offset": offset + 2, "vocab_size": 3, "hidden_size": 32, "input_feat_size": 16}
    audio |= {"conf_num_attention_heads": 2, "conf_num_hidden_layers": 2, "sscp_conv_channel_size": [8, 4]}
    vision = {"vocab_offset": offset, "vocab_size": 2, "model_args": {"channel_multiplier": 0.05}}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = hf.Gemma3nConfig(text_config=TEXT | text, audio_config=audio, vision_config=vision, **ids)
    config.audio_soft_tokens_per_image = 30
    build = hf.AutoModel.from_config

    def build_part(config):
        return build(config) if find_spec("timm") or config.model_type != "gemma3n_vision" else torch.nn.Identity()

    with patch.object(hf.AutoModel, "from_config", build_part):
        model = hf.Gemma3nForConditionalGeneration(config)
    pictures = SiglipImageProcessorPil(size={"height": 256, "width": 256}, do_normalize=False)
    template = _parts_template(audio="<audio_soft_token>", image="<image_soft_token>")
    extractor = hf.Gemma3nAudioFeatureExtractor(feature_size=16)
    return model, hf.Gemma3nProcessor(extractor, pictures, tokenizer, template, audio_seq_length=30)


FAMILIES = {
    "qwen2_audio": _qwen2_audio,
    "audioflamingo3": _audioflamingo3,
    "idefics3": _idefics3,
    "minicpm_v": _minicpm_v,
    "gemma3n": _gemma3n,
}


def write_towers(folder, family):
    model, processor = FAMILIES[family]()
    randomize(model)
    if family == "minicpm_v":
        tiny_qwen3_5.randomize_recurrent(model.model.language_model)
    if family == "gemma3n":
        model.lm_head.weight.data *= 0.05  # it is tied, and would otherwise make each token repeat the last
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def clip(seconds):
    rng = np.random.default_rng(int(100 * seconds))
    times = np.arange(int(seconds * 16000)) / 16000
    sweep = np.sin(2 * np.pi * rng.uniform(200, 900) * times * (1 + times))
    return encode_audio(0.3 * sweep + 0.02 * rng.standard_normal(len(times)), 16000)


def to_file(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def picture(width, height):
    blotches = np.random.default_rng(width * height).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return to_file(Image.fromarray(blotches).resize((width, height)))


def reference_tokens(model, processor, kind, files, question, count, **options):
    content = [{"type": kind}] * len(files) + [{"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    if kind == "image":
        media = {"images": [[Image.open(io.BytesIO(file)) for file in files]]}
    else:
        media = {"audio": [decode_audio(file, 16000) for file in files]}
    inputs = processor(text=[text], **media, **options, return_tensors="pt")
    with torch.no_grad():
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()
