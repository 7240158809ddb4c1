"""The cascade with default settings, beside a plain script on the same models, in one run."""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from piper import PiperVoice
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperForConditionalGeneration, WhisperProcessor

from common import FILLER, REPLY_TOKENS, Timing, alternate, ask, decode_rate, print_head, print_machine, print_row
from voxmesh import Client
from voxmesh.core.settings import Settings
from voxmesh.media.audio import decode_audio
from voxmesh.media.formats import make_encoder
from voxmesh.models.piper.voice import locate
from voxmesh_services.bench.listener import QUESTIONS
from voxmesh_services.launch.launcher import Launcher


class PlainScript:
    """Whisper, `generate`, then Piper on the whole reply, each as its own library runs it."""

    def __init__(self, settings: Settings) -> None:
        self.processor = WhisperProcessor.from_pretrained(settings.ears)
        self.whisper = WhisperForConditionalGeneration.from_pretrained(settings.ears)
        self.tokenizer = AutoTokenizer.from_pretrained(settings.thinker, padding_side="left")
        self.thinkers = {
            dtype: AutoModelForCausalLM.from_pretrained(settings.thinker, dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        }
        self.voice = PiperVoice.load(locate(settings.voice[0])[0])

    def think(self, questions: list[str], dtype: torch.dtype, **more: Any) -> list[str]:
        chats = [[{"role": "user", "content": question}] for question in questions]
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        lengths = {"max_new_tokens": REPLY_TOKENS, "min_new_tokens": REPLY_TOKENS}
        output = self.thinkers[dtype].generate(**inputs, **lengths, do_sample=False, **more)
        return self.tokenizer.batch_decode(output[:, -REPLY_TOKENS:], skip_special_tokens=True)

    def decode_rate(self, questions: list[str], dtype: torch.dtype) -> float:
        times = []

        def tick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        self.think(questions, dtype, logits_processor=[tick])
        return len(questions) * (len(times) - 1) / (times[-1] - times[0])

    def answer_seconds(self, clips: list[bytes], dtype: torch.dtype) -> float:
        started_at = time.perf_counter()
        samples = [decode_audio(clip, 16000) for clip in clips]
        features = self.processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        questions = self.processor.batch_decode(self.whisper.generate(features), skip_special_tokens=True)
        for reply in self.think([question.strip() for question in questions], dtype):
            list(self.voice.synthesize(reply))
        return time.perf_counter() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    settings = Settings(http_port=0, grpc_port=0, log_level="warning")
    plain = PlainScript(settings)
    print_machine()
    started_at = time.perf_counter()
    with Launcher(settings) as mesh, Client(mesh.grpc_address) as client:
        ready_seconds = time.perf_counter() - started_at
        questions = itertools.cycle(QUESTIONS)  # new ones each round, so prefix reuse saves the system prompt alone
        spoken: list[Timing] = []

        def record(question: str) -> bytes:
            return make_encoder("wav").encode(b"".join(e.audio for e in client.speak(question, seed=0)), last=True)

        def compare(
            work: str, batches: list[Any], ours: Callable[..., float], theirs: Callable[..., float], rate: bool
        ) -> None:
            feeds = [iter(batches) for _ in range(3)]
            mine, *peers = alternate(
                rounds,
                lambda: ours(next(feeds[0])),
                lambda: theirs(next(feeds[1]), torch.float32),
                lambda: theirs(next(feeds[2]), torch.bfloat16),
            )
            print_row(work, mine, *peers, mine / max(peers) if rate else min(peers) / mine)

        def text_rate(batch: list[str]) -> float:
            return decode_rate(ask(mesh.grpc_address, [{"messages": q, "text_only": True} for q in batch]))

        def first_audio(clips: list[bytes]) -> float:
            spoken.extend(ask(mesh.grpc_address, [{"audio": clips[0]}]))
            return spoken[-1].first_audio

        def last_end(clips: list[bytes]) -> float:
            return max(timing.end for timing in ask(mesh.grpc_address, [{"audio": clip} for clip in clips]))

        print_head("Work", "voxmesh", "plain, float32", "plain, bfloat16", "gain over the better")
        for size in (1, 8):
            batches = [[f"{next(questions)} {FILLER}" for _ in range(size)] for _ in range(rounds + 1)]
            compare(f"decode at batch {size}, tokens/s", batches, text_rate, plain.decode_rate, True)
        for size, work, ours in (
            (1, "first audio, s", first_audio),
            (8, "8 at once, until the last ends, s", last_end),
        ):
            clips = [[record(next(questions)) for _ in range(size)] for _ in range(rounds + 1)]
            compare(f"spoken question: {work}", clips, ours, plain.answer_seconds, False)
        memory = [psutil.Process(child.process.pid).memory_full_info() for child in mesh.children]
        print(f"\nready in {ready_seconds:.1f} s")
        print(f"memory after the run: {sum(m.rss for m in memory) / 2**30:.2f} GiB resident, summed over the processes")
        print(f"gaps in the playback of {len(spoken)} lone replies: {sum(timing.gaps for timing in spoken)}")


if __name__ == "__main__":
    main()
