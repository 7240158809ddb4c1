"""Small random tower-and-decoder checkpoints, saved by transformers with their processors."""

import io

import numpy as np
import torch
import transformers as hf
from PIL import Image

from helpers import SMOL, encode_audio
from tiny_thinkers import randomize
from voxmesh.media.audio import decode_audio
from voxmesh.weights.checkpoint import Checkpoint

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 1024}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 49280, "eos_token_id": 2}
WINDOW_SECONDS = 2
# Like several published ones, it takes a content only as a list of parts.
FLAMINGO_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'audio' %}<sound>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def _audio_parts(*special_tokens):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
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
    processor = hf.AudioFlamingo3Processor(extractor, tokenizer, FLAMINGO_TEMPLATE)
    return hf.AudioFlamingo3ForConditionalGeneration(config), processor


def smolvlm_processor(**sizes):
    checkpoint = Checkpoint(SMOL_VLM)
    rows = sizes.pop("rows", 64)
    pictures = hf.Idefics3ImageProcessorPil.from_dict(checkpoint.json("preprocessor_config.json") | sizes)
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


FAMILIES = {"qwen2_audio": _qwen2_audio, "audioflamingo3": _audioflamingo3, "idefics3": _idefics3}


def write_towers(folder, family):
    model, processor = FAMILIES[family]()
    randomize(model).save_pretrained(folder)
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


def reference_tokens(model, processor, kind, file, question, count, **options):
    content = [{"type": kind}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    media = {"images": [Image.open(io.BytesIO(file))]} if kind == "image" else {"audio": [decode_audio(file, 16000)]}
    inputs = processor(text=[text], **media, **options, return_tensors="pt")
    with torch.no_grad():
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()
