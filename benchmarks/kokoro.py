"""Kokoro in the mesh, beside onnxruntime on the same graph, phonemes and cores."""

import argparse
import asyncio
import time

import jiwer
import numpy as np
import onnxruntime
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from common import add_cpu_isa, print_head, print_machine, print_row, time_stream
from voxmesh import AsyncClient, start_mesh
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.formats import encode_file
from voxmesh.models.kokoro.files import Files
from voxmesh.models.kokoro.phonemes import symbols_of
from voxmesh.runtime.cores import available_cores

SENTENCES = [  # of 30 words each
    "The ferry to the northern islands leaves every morning from the old harbour, and passengers who bring a bicycle "
    "should arrive early because the lower deck fills up very quickly.",
    "When the storm finally moved out to sea, the neighbours came into the street with brooms and ladders to clear "
    "the branches that had fallen across their roofs and gardens.",
    "I have moved your appointment to the following afternoon, so please remember to bring your insurance card and a "
    "list of any medicines that you are taking at the moment.",
    "Most people assume that a good loaf of bread needs expensive flour, but patience and a properly heated oven "
    "matter far more than anything you could buy at the market.",
    "She had never planned to become a teacher, yet after one summer of helping children with their reading she could "
    "not imagine spending her life in any other way again.",
    "Before you replace the battery, switch the device off completely and wait until the small green light beside the "
    "charging port has stopped blinking for at least a whole minute.",
]


class Graph:
    """It speaks a sentence at a time, as Kokoro's own servers do."""

    def __init__(self, files: Files) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = available_cores()
        self._session = onnxruntime.InferenceSession(files.file("onnx/model.onnx"), options)
        self._vocabulary = files.vocabulary()
        self._styles = files.styles(files.named[0])
        self._language = files.languages[files.named[0]]

    def speak(self, text: str) -> bytes:
        ids = [self._vocabulary[own] for own in symbols_of(text, self._language) if own in self._vocabulary]
        inputs = {"input_ids": [[0, *ids, 0]], "style": self._styles[len(ids) - 1][None], "speed": np.ones(1, "f4")}
        [[samples]] = self._session.run(None, inputs)
        return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


async def listen(address: str, count: int) -> tuple[int, float]:
    """The listeners' gaps, and the latest first audio. They start a second apart, and each hears four sentences."""

    async def listener(client: AsyncClient, index: int) -> tuple[int, float]:
        await asyncio.sleep(index)
        timing = await time_stream(client.speak(" ".join((SENTENCES * 3)[index : index + 4])))
        return timing.gaps, timing.first_audio

    async with AsyncClient(address) as client:
        gaps, firsts = zip(*await asyncio.gather(*(listener(client, index) for index in range(count))), strict=True)
    return sum(gaps), max(firsts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voice", default="af_heart", help="a name, or a .bin file")
    parser.add_argument("--listeners", type=int, nargs="*", default=[3])
    parser.add_argument("--ears", default="openai/whisper-small", help="the judge of word errors")
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    print_machine(arguments.cpu_isa)
    graph = Graph(Files([arguments.voice]))
    options = {"voice": arguments.voice, "ears": arguments.ears, "cpu_isa": arguments.cpu_isa, "admission": "off"}
    with start_mesh(only="speech,transcription", **options) as mesh:
        graph.speak("Hello there.")
        list(mesh.speak("Hello there."))
        firsts, ends, speeches = ([], []), ([], []), ([], [])
        for sentence in SENTENCES:
            for side, stream in enumerate((lambda t: (e.audio for e in mesh.speak(t)), lambda t: [graph.speak(t)])):
                started_at = time.perf_counter()
                times, pieces = zip(*((time.perf_counter() - started_at, own) for own in stream(sentence)), strict=True)
                firsts[side].append(times[0])
                ends[side].append(times[-1])
                speeches[side].append(b"".join(pieces))
                time.sleep(0.3)  # onnxruntime's threads spin after a run
        print_head("Seconds", "voxmesh", "onnxruntime", "gain")
        for name, (ours, theirs) in (("to speak a sentence", ends), ("to its first audio", firsts)):
            print_row(name, float(np.mean(ours)), float(np.mean(theirs)), float(np.mean(theirs) / np.mean(ours)))
        print_row("of audio", *(sum(map(len, own)) / 2 / OUTPUT_RATE / len(own) for own in speeches), "")
        normalize = EnglishTextNormalizer({})
        heard = [[normalize(mesh.transcribe(encode_file("wav", pcm)).text) for pcm in own] for own in speeches]
        print_row("word errors", *(f"{jiwer.wer(list(map(normalize, SENTENCES)), own):.1%}" for own in heard), "")
        print()
        for count in arguments.listeners:
            gaps, first_audio = asyncio.run(listen(mesh.grpc_address, count))
            print(f"{count} listeners: {gaps} gaps, first audio within {first_audio:.2f} s")
        for replica in mesh.status().stages:
            print(f"the {replica.stage} holds {psutil.Process(replica.pid).memory_info().rss >> 20} MiB")


if __name__ == "__main__":
    main()
