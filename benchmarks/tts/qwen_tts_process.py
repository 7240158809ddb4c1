"""The makers' `qwen-tts` package, run in a process of its own. It answers pickled calls of this file's functions."""

import json
import os
import pickle
import sys
import time
import traceback
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock

import torch

# Only the 25 Hz codec uses these.
for name in ("sox", "einops", "torchaudio.compliance.kaldi", "qwen_tts.core.tokenizer_25hz.vq.speech_vq"):
    sys.modules[name] = MagicMock(__spec__=MagicMock())
ANSWERS = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # The package prints warnings.

from qwen_tts import Qwen3TTSModel  # noqa: E402
from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model  # noqa: E402
from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

GREEDY = {"do_sample": False, "subtalker_dosample": False}


def tensor_shapes(folder):
    """The tensors that the package's own classes have for the folder's configs, by file."""
    config = json.loads(Path(folder, "config.json").read_text())
    codec = json.loads(Path(folder, "speech_tokenizer/config.json").read_text())
    with torch.device("meta"):
        models = {
            "model.safetensors": Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**config)),
            "speech_tokenizer/model.safetensors": Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**codec)),
        }
    return {
        file: {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        for file, model in models.items()
    }


def random_tensor(name, shape, generator):
    """No bias is zero and no norm is one, and the audio is loud but does not clip. Values are exact in bfloat16."""
    noise = torch.randn(shape, generator=generator)
    if "embed" in name:
        values = noise
    elif len(shape) > 1:
        is_transposed = ".block.1.conv." in name and name.startswith("decoder.")
        values = noise / (2 * shape[0] if is_transposed else noise[0].numel()) ** 0.5
        values *= 0.4 if name.startswith("decoder.decoder.") and ".conv2." in name else 1
        values *= 0.1 if name.startswith("decoder.decoder.") and shape[0] == 1 else 1
        values *= 10 if name.startswith("encoder.encoder.layers.0.") else 1
    elif name.endswith(("scale", "gamma")):
        values = 0.5 + 0.1 * noise
    else:
        values = 0.1 * noise + name.endswith(("weight", "cluster_usage", "initialized"))
    return values.bfloat16()


def write_weights(folder, end_scale=1.0, dtype="float32"):
    """`end_scale` multiplies the end code's logit. At 0 the talker never ends."""
    generator = torch.Generator().manual_seed(0)
    end_code = json.loads(Path(folder, "config.json").read_text())["talker_config"]["codec_eos_token_id"]
    for file, shapes in tensor_shapes(folder).items():
        tensors = {
            name: random_tensor(name, shape, generator).to(getattr(torch, dtype)) for name, shape in shapes.items()
        }
        if "talker.codec_head.weight" in tensors:
            tensors["talker.codec_head.weight"][end_code] *= end_scale
        save_file(tensors, Path(folder, file), {"format": "pt"})


@cache
def load(folder, dtype="float32"):
    return Qwen3TTSModel.from_pretrained(folder, dtype=getattr(torch, dtype))


def encode_voice(folder, samples):
    [voice] = load(folder).create_voice_clone_prompt((samples, 24_000), "unused")
    return voice.ref_spk_embedding.numpy(), voice.ref_code.numpy()


def decode(folder, codes):
    """One whole decode. The package's own goes 300 frames at a time, and loses context at each border."""
    return load(folder).model.speech_tokenizer.model.decoder(torch.tensor(codes).T[None]).ravel().numpy()


def generate(folder, text, max_frames, **request):
    """Return the greedy codes that the checkpoint's entry point would decode, a reference's included."""
    model = load(folder)
    codec = model.model.speech_tokenizer
    codec.decode = MagicMock(wraps=codec.decode)
    try:
        entry_point(model)(text, max_new_tokens=max_frames + 1, **GREEDY, **request)  # It drops the last frame.
        return codec.decode.call_args.args[0][0]["audio_codes"].numpy()
    finally:
        del codec.decode


def entry_point(model):
    kind = model.model.tts_model_type
    return model.generate_voice_clone if kind == "base" else getattr(model, f"generate_{kind}")


def time_generation(folder, dtype, threads, texts, num_frames, **request):
    """Return the seconds that one batch takes, and the seconds of its audio."""
    torch.set_num_threads(threads)
    generate_audio = entry_point(load(folder, dtype))
    start = time.perf_counter()
    audio, rate = generate_audio(texts, max_new_tokens=num_frames + 1, **request)
    return time.perf_counter() - start, sum(map(len, audio)) / rate


torch.set_grad_enabled(False)
while sys.stdin.buffer.peek(1):
    function, arguments, keywords = pickle.load(sys.stdin.buffer)
    try:
        answer = globals()[function](*arguments, **keywords)
    except Exception:
        answer = RuntimeError(traceback.format_exc())
    pickle.dump(answer, ANSWERS)
    ANSWERS.flush()
