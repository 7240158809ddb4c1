"""Kokoro in the mesh, beside onnxruntime on the same graph, phonemes and cores."""

import argparse
import asyncio
import time

import jiwer
import numpy as np
import onnxruntime
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.common import add_cpu_isa, print_head, print_machine, print_row, time_stream
from voxmesh import AsyncClient, start_mesh
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.formats import encode_file
from voxmesh.models.kokoro.files import KokoroFiles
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


class OnnxKokoro:
    """The graph in onnxruntime speaks a sentence at a time, as Kokoro's clips servers do."""

    def __init__(self, files: KokoroFiles) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = available_cores()
        self._session = onnxruntime.InferenceSession(files.file("onnx/model.onnx"), options)
        self._vocabulary = files.vocabulary()
        self._styles = files.styles(files.named[0])
        self._language = files.languages[files.named[0]]

    def speak(self, text: str) -> bytes:
        ids = [self._vocabulary[symbol] for symbol in symbols_of(text, self._language) if symbol in self._vocabulary]
        inputs = {"input_ids": [[0, *ids, 0]], "style": self._styles[len(ids) - 1][None], "speed": np.ones(1, "f4")}
        [[samples]] = self._session.run(None, inputs)
        return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


async def listen(address: str, count: int) -> tuple[int, float]:
    """Return all underruns and the worst first audio. Listeners start a second apart, with four sentences each."""

    async def listener(client: AsyncClient, index: int) -> tuple[int, float]:
        await asyncio.sleep(index)
        timing = await time_stream(client.speak(" ".join((SENTENCES * 3)[index : index + 4])))
        return timing.underruns, timing.first_audio

    async with AsyncClient(address) as client:
        gaps, firsts = zip(*await asyncio.gather(*(listener(client, index) for index in range(count))), strict=True)
    return sum(gaps), max(firsts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voice", default="af_heart", help="a name, or a .bin file")
    parser.add_argument("--listeners", type=int, nargs="*", default=[3])
    parser.add_argument("--ears", default="openai/whisper-small", help="the recogniser that measures word errors")
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    print_machine(arguments.cpu_isa)
    graph = OnnxKokoro(KokoroFiles([arguments.voice]))
    options = {"voice": arguments.voice, "ears": arguments.ears, "cpu_isa": arguments.cpu_isa, "admission": "off"}
    with start_mesh(only="speech,transcription", **options) as mesh:
        graph.speak("Hello there.")
        list(mesh.speak("Hello there."))
        engines = (lambda text: (event.audio for event in mesh.speak(text)), lambda text: [graph.speak(text)])
        firsts, ends, speeches = ([], []), ([], []), ([], [])  # Each pair is the mesh's and then onnxruntime's.
        for sentence in SENTENCES:
            for side, stream in enumerate(engines):
                started_at = time.perf_counter()
                timed_chunks = [(time.perf_counter() - started_at, pcm) for pcm in stream(sentence)]
                times, chunks = zip(*timed_chunks, strict=True)
                firsts[side].append(times[0])
                ends[side].append(times[-1])
                speeches[side].append(b"".join(chunks))
                time.sleep(0.3)  # onnxruntime's threads spin after a run.
        print_head("Seconds", "voxmesh", "onnxruntime", "gain")
        for name, (ours, theirs) in (("to speak a sentence", ends), ("to its first audio", firsts)):
            print_row(name, float(np.mean(ours)), float(np.mean(theirs)), float(np.mean(theirs) / np.mean(ours)))
        print_row("of audio", *(sum(map(len, clips)) / 2 / OUTPUT_RATE / len(clips) for clips in speeches), "")
        normalize = EnglishTextNormalizer({})
        expected = list(map(normalize, SENTENCES))
        transcripts = [
            [normalize(mesh.transcribe(encode_file("wav", pcm)).text) for pcm in clips] for clips in speeches
        ]
        print_row("word errors", *(f"{jiwer.wer(expected, texts):.1%}" for texts in transcripts), "")
        print()
        for count in arguments.listeners:
            gaps, first_audio = asyncio.run(listen(mesh.grpc_address, count))
            print(f"{count} listeners: {gaps} gaps, first audio within {first_audio:.2f} s")
        for replica in mesh.status().stages:
            print(f"the {replica.stage} holds {psutil.Process(replica.pid).memory_info().rss >> 20} MiB")


if __name__ == "__main__":
    main()
