"""How far the 16-bit, int8 and int4 kernels are from float32. `make peers` installs llama.cpp."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from harness.common import print_head, print_machine, print_row
from harness.llama_peer import Llama
from thinker.speculation import ORDINARY, PASSAGES
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.kernels import choose_kernels
from voxmesh.kernels.layout import Layout
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.models.piper.talker import PiperTalker
from voxmesh.models.piper.vocoder import PiperVocoder
from voxmesh.models.qwen3_omni.code2wav import Code2Wav
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.stages.talker.clause_voice import Clause
from voxmesh.stages.vocoder.worker import VocoderModel
from voxmesh.weights.tensors import RandomWeights

CONTEXT_TOKENS = 1024


def decode(model: VocoderModel, chunk: Chunk) -> np.ndarray:
    stream = model.open("")
    stream.push(chunk)
    stream.end()
    return model.decode([stream.take(stream.ready()[0])])[0]


def print_snr(label: str, exact: np.ndarray, rounded: np.ndarray) -> None:
    print_row(label, f"signal to noise {10 * np.log10(exact.var() / np.square(exact - rounded).mean()):.0f} dB")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, help="JSON lines of recordings, whose transcripts add to the text")
    manifest = parser.parse_args().manifest
    entries = [json.loads(line) for line in manifest.read_text().splitlines()] if manifest else []
    entries = [entry for entry in entries if entry["text"] and entry["language"] == "en" and entry["seconds"] <= 30]
    settings = Settings()
    float32_and_16_bit = [choose_kernels("cpu", dtype) for dtype in ("float32", "auto")]
    print_machine()
    print_head("Model", "against `float32`")
    text = " ".join(ORDINARY + PASSAGES + [entry["text"] for entry in entries])
    log_probabilities = []
    for kernels in [*float32_and_16_bit, *(choose_kernels("cpu", "auto", quantize) for quantize in ("int8", "int4"))]:
        model = load_chat_model(settings.thinker, kernels, CONTEXT_TOKENS)
        tokens = model.template.encode([{"role": "user", "content": text}])[:CONTEXT_TOKENS]
        layout = Layout([Span(TokenSequence([]), 0, tokens, range(CONTEXT_TOKENS // 16), True)], kernels.device)
        log_probabilities.append(model.logits(model.hidden_states(layout, [])).log_softmax(1))
    for kind in ("Q8_0", "Q4_0"):
        logits = Llama(kind, 1, CONTEXT_TOKENS).teacher_forced_logits(tokens)
        log_probabilities.append(torch.from_numpy(logits).log_softmax(1))
    exact, *others = log_probabilities
    for name, rounded in zip(("16-bit", "int8", "int4", "llama.cpp q8_0", "llama.cpp q4_0"), others, strict=True):
        divergence = (exact.exp() * (exact - rounded)).sum(1).mean()
        same = (exact.argmax(1) == rounded.argmax(1)).sum()
        print_row(
            f"SmolLM2, {name}, teacher-forced",
            f"mean KL {divergence:.2e}; the same best token at {same} of {len(exact)}",
        )

    talkers = [PiperTalker(settings.voice, kernels) for kernels in float32_and_16_bit]
    clause = PASSAGES[0].partition(". ")[0]
    voices = [talker.load_voice(talker.voices[0]) for talker in talkers]
    latents = [run_to_end(voice.speak(clause, Clause(voice, clause, 0, 0))) for voice in voices]
    chunks = [Chunk("latents", tensors={"latents": tensor}) for tensor in latents]
    vocoders = [PiperVocoder(settings.voice, kernels) for kernels in float32_and_16_bit]
    print_snr("Piper's talker, its latents", *latents)
    print_snr("Piper's vocoder", *(decode(vocoder, chunks[0]) for vocoder in vocoders))
    print_snr("Piper's talker and vocoder", *map(decode, vocoders, chunks))

    omni = Settings(model=str(Path(__file__).parents[1] / "qwen3-omni-30b"), random_weights=True)
    vocoders = [Code2Wav(Source(omni), RandomWeights().take, kernels, omni) for kernels in float32_and_16_bit]
    codes = np.random.default_rng(0).integers(2048, size=(12, 16))
    chunk = Chunk("codes", tensors={"codes": codes})
    print_snr("code2wav, random weights", *(decode(vocoder, chunk) for vocoder in vocoders))


if __name__ == "__main__":
    main()
