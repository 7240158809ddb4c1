"""Kokoro in the mesh, beside onnxruntime on the same graph, phonemes and cores."""

import argparse
import asyncio
import time
from dataclasses import replace
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime
import psutil
import torch
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.common import add_cpu_isa, print_head, print_machine, print_row, ratio_cells, time_stream
from voxmesh import AsyncClient, Client, start_mesh
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.kernels import choose_kernels
from voxmesh.media.formats import encode_file
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.kokoro.phonemes import symbols_of
from voxmesh.models.kokoro.talker import KokoroTalker
from voxmesh.models.kokoro.vocoder import KokoroVocoder
from voxmesh.reading.clauses import ClauseCutter
from voxmesh.runtime.cores import available_cores
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.stages.talker.clause_voice import Clause

# These model-written sentences have about 30 words each, and over 1,000 in all.
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()
TIMED_SENTENCES = SENTENCES[:6]


class OnnxKokoro:
    """The graph in onnxruntime speaks a sentence at a time, as Kokoro's own servers do."""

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
        timing = await time_stream(client.speak(" ".join((TIMED_SENTENCES * 3)[index : index + 4])))
        return timing.underruns, timing.first_audio

    async with AsyncClient(address) as client:
        gaps, firsts = zip(*await asyncio.gather(*(listener(client, index) for index in range(count))), strict=True)
    return sum(gaps), max(firsts)


def compare_speed(mesh: Client, graph: OnnxKokoro) -> None:
    engines = (lambda text: (event.audio for event in mesh.speak(text)), lambda text: [graph.speak(text)])
    firsts, ends, lengths = ([], []), ([], []), ([], [])  # Each pair is the mesh's and then onnxruntime's.
    for stream in engines:
        list(stream("Hello there."))
    for sentence in TIMED_SENTENCES:
        for side, stream in enumerate(engines):
            time.sleep(0.3)  # onnxruntime's threads spin after a run.
            started_at = time.perf_counter()
            timed_chunks = [(time.perf_counter() - started_at, pcm) for pcm in stream(sentence) if pcm]
            times, chunks = zip(*timed_chunks, strict=True)
            firsts[side].append(times[0])
            ends[side].append(times[-1])
            lengths[side].append(sum(map(len, chunks)) / 2 / OUTPUT_RATE)
    print_head("Seconds", "voxmesh", "onnxruntime", "Ratio", "Target")
    for name, seconds, target in (("to speak a sentence", ends, 2.5), ("to its first audio", firsts, None)):
        ours, theirs = np.mean(seconds, axis=1)
        print_row(name, ours, theirs, *ratio_cells(theirs / ours, target))
    print_row("of audio in a sentence", *np.mean(lengths, axis=1), "", "")


def compare_word_errors(mesh: Client, graph: OnnxKokoro, sentences: list[str]) -> None:
    normalize = EnglishTextNormalizer({})
    expected = list(map(normalize, sentences))
    engines = {"voxmesh": lambda text: b"".join(event.audio for event in mesh.speak(text)), "onnxruntime": graph.speak}
    print_head("Speech by", "words", "errors", "word error rate")
    for name, speak in engines.items():
        heard = [normalize(mesh.transcribe(encode_file("wav", speak(text))).text) for text in sentences]
        counts = jiwer.process_words(expected, heard)
        errors = counts.substitutions + counts.deletions + counts.insertions
        print_row(name, sum(map(len, counts.references)), errors, f"{counts.wer:.1%}")


def compare_with_float32(files: KokoroFiles, cpu_isa: str | None) -> None:
    """Both decoders get the same prosody, since the least change of pitch moves the phase of all later samples."""
    kernels = choose_kernels("cpu", "auto", cpu_isa=cpu_isa)
    talker = KokoroTalker(files, kernels)
    fast, exact = KokoroVocoder(files, kernels), KokoroVocoder(files, choose_kernels("cpu", "float32"))
    voice = talker.load_voice(files.named[0])
    clauses = []
    for sentence in TIMED_SENTENCES[:3]:
        cutter = ClauseCutter(talker.clause_lengths)
        clauses += cutter.push(sentence) + cutter.flush()
    errors: dict[str, list[tuple[float, float, float]]] = {"16 bits": [], "16 bits and sampled silence": []}
    for text in clauses:
        [(chunk, _)] = run_to_end(voice.synthesize(text, Clause(voice, text, seed=0, index=0)))
        untrimmed = replace(chunk, tensors={**chunk.tensors, "kept": np.array([0, len(chunk.tensors["frames"])])})
        for rows, utterance in zip(errors.values(), (untrimmed, chunk), strict=True):
            rows.append(audio_error(*(run_to_end(vocoder.decode_utterance(utterance)) for vocoder in (fast, exact))))
    print_head(f"dB, mean (worst) of {len(clauses)} clauses", "SNR of samples", "SNR of spectra", "change of level")
    for name, rows in errors.items():
        samples, spectra, levels = np.array(rows).T
        ratios = (f"{values.mean():.0f} ({values.min():.0f})" for values in (samples, spectra))
        print_row(name, *ratios, f"{levels.mean():.2f} ({levels.max():.2f})")


def audio_error(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float, float]:
    """Return in dB the signal-to-noise ratios of the samples and of their spectra, and the change of level."""

    def decibels(signal: torch.Tensor, other: torch.Tensor) -> float:
        return 20 * float((signal.norm() / other.norm()).log10())

    samples = torch.tensor(np.stack([expected, actual]))
    spectra = torch.stft(samples, 1024, window=torch.hann_window(1024), return_complex=True).abs()
    return decibels(samples[0], samples.diff(dim=0)), decibels(spectra[0], spectra.diff(dim=0)), abs(decibels(*samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voice", default="af_heart", help="a name, or a .bin file")
    parser.add_argument("--listeners", type=int, nargs="*", default=[4], help="how many listen at once")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--word-errors", action="store_true", help="count word errors in place of timing")
    modes.add_argument("--precision", action="store_true", help="compare the decoder with float32 in place of timing")
    parser.add_argument("--ears", default="openai/whisper-small", help="the recogniser that measures word errors")
    parser.add_argument("--sentences", type=Path, help="another text for word errors, with a sentence on each line")
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    print_machine(arguments.cpu_isa)
    files = KokoroFiles([arguments.voice])
    if arguments.precision:
        return compare_with_float32(files, arguments.cpu_isa)
    graph = OnnxKokoro(files)
    options = {"voice": arguments.voice, "cpu_isa": arguments.cpu_isa, "admission": "off"}
    if arguments.word_errors:
        sentences = arguments.sentences.read_text().splitlines() if arguments.sentences else SENTENCES
        with start_mesh(only="speech,transcription", ears=arguments.ears, **options) as mesh:
            return compare_word_errors(mesh, graph, sentences)
    with start_mesh(only="speech", **options) as mesh:
        compare_speed(mesh, graph)
        print()
        print_head("Listeners at once", "Gaps", "Worst first audio, s")
        for count in arguments.listeners:
            print_row(count, *asyncio.run(listen(mesh.grpc_address, count)))
        print()
        print_head("Stage", "Resident memory, MiB")
        for replica in mesh.status().stages:
            print_row(replica.stage, psutil.Process(replica.pid).memory_info().rss >> 20)


if __name__ == "__main__":
    main()
