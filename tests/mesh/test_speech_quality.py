"""Real weights and default settings: what the mesh says, and what it hears. Run with -s for the figures."""

import asyncio
from functools import cache

import jiwer
import numpy as np
import pytest
import soxr
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from helpers import FLOAT32, QUESTION, VOICES, audio_of, chain, encode_audio
from voxmesh import AsyncClient, Client
from voxmesh.core.chunk import Chunk
from voxmesh.media.audio import decode_audio
from voxmesh.models.whisper.recognizer import Whisper
from voxmesh.stages.encoder.worker import EncoderWorker

SENTENCES = [
    "The weather will be sunny tomorrow, with a light wind from the west.",
    "Please remember to bring your umbrella when you leave the house.",
    "I would like to book a table for dinner this evening.",
    "The train to the airport leaves from the second platform.",
    "She opened the window and listened to the birds in the garden.",
    "Could you tell me how to get to the nearest hospital?",
    "Our meeting has been moved to Thursday afternoon.",
    "He bought fresh bread, some cheese and a bottle of water.",
    "The children played in the park until it started to rain.",
    "Thank you for calling, and have a wonderful day.",
    "Your package should arrive before the end of the week.",
    "Reading a good book is a great way to relax after work.",
    "The museum is closed on Mondays during the winter.",
    "Turn left at the next corner and walk across the bridge.",
    "My brother is learning to play the piano at school.",
    "We need to finish the report before the manager comes back.",
    "A cup of coffee in the morning helps me wake up.",
    "The library has a large collection of old maps and letters.",
    "I am sorry, but I did not understand your question.",
    "They spent the whole summer traveling around the country by car.",
]
WORDS = ["Yes.", "No.", "Stop.", "Hello.", "Tomorrow.", "Thanks.", "Cancel.", "Continue."]
WORDS += ["Wait.", "Please.", "Help.", "Goodbye.", "Sorry.", "Maybe.", "Repeat.", "Operator."]
RATE = 16000


@cache
def stock(name):
    return WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)


def transcribe_with_stock(name, clips):
    processor, model = stock(name)
    features = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    encoded = model.get_encoder()(features)  # or language detection would run the encoder a second time
    return processor.batch_decode(model.generate(encoder_outputs=encoded, max_new_tokens=60), skip_special_tokens=True)


def word_errors(expected, transcripts):
    normalize = stock("openai/whisper-tiny")[0].tokenizer.normalize
    return jiwer.wer([normalize(text) for text in expected], [normalize(text) for text in transcripts])


@pytest.fixture(scope="module")
def clips(default_mesh):
    with Client(default_mesh.grpc_address) as client:
        spoken = {text: audio_of(client.speak(text, seed=0)) for text in SENTENCES + WORDS}
    return {text: soxr.resample(samples, 24000, RATE) for text, samples in spoken.items()}


async def transcribe_with_mesh(mesh, files):
    async with AsyncClient(mesh.grpc_address) as client:
        replies = await asyncio.gather(*(client.upload([file], text_only=True, max_tokens=1) for file in files))
    return [reply.heard[0] for reply in replies]


def test_twenty_sentences_are_understood_by_whisper_base(clips):
    errors = word_errors(SENTENCES, transcribe_with_stock("openai/whisper-base", [clips[text] for text in SENTENCES]))
    print(f"speech: {errors:.1%} word errors")
    assert errors <= 0.05


@pytest.mark.parametrize("condition", ["clean", "noisy", "8 kHz", "one word"])
async def test_hearing_is_within_a_point_or_a_word_of_stock_whisper(mesh, clips, condition):
    texts = {"clean": SENTENCES[::2], "noisy": SENTENCES, "8 kHz": SENTENCES[1::2], "one word": WORDS}[condition]
    rng = np.random.default_rng(0)
    noise = 10 ** (-10 / 20) if condition == "noisy" else 0  # 10 dB under the speech
    sounds = [clips[t] + noise * clips[t].std() * rng.standard_normal(len(clips[t]), np.float32) for t in texts]
    files = [encode_audio(sound, RATE, to_rate=8000 if condition == "8 kHz" else None) for sound in sounds]
    ours = word_errors(texts, await transcribe_with_mesh(mesh, files))
    theirs = word_errors(
        texts, transcribe_with_stock("openai/whisper-tiny", [decode_audio(file, RATE) for file in files])
    )
    print(f"{condition}: {ours:.1%} word errors, stock {theirs:.1%}")
    assert ours <= theirs + max(0.01, 1 / len(texts) if condition == "one word" else 0)


async def test_requests_that_share_a_step_get_the_transcripts_of_stock_whisper(clips):
    """The encoder is held back until every request is ready, so they share a step however fast the machine is."""
    files = [encode_audio(clips[text], RATE) for text in SENTENCES[:2]]
    inputs = [Chunk("audio", tensors={"file": np.frombuffer(file, np.uint8)}) for file in files]
    worker = EncoderWorker(Whisper("openai/whisper-tiny", FLOAT32), len(files))
    were_ready = set()

    def choose_once_all_are_ready(jobs, choose=worker.choose):
        were_ready.update(job for job in jobs if choose([job]))
        return choose(jobs) if len(were_ready) == len(files) else []

    worker.choose = choose_once_all_are_ready
    async with chain(worker, by_deadline=False) as stage:
        replies = await asyncio.gather(*(stage.run([chunk]) for chunk in inputs))
        assert stage.actors[0].steps.largest_batch == len(files)
    expected = transcribe_with_stock("openai/whisper-tiny", [decode_audio(file, RATE) for file in files])
    assert [chunks[0].text.strip() for chunks, _ in replies] == [text.strip() for text in expected]


async def test_short_and_long_clips_at_once_equal_their_solo_answers(mesh, clips):
    pause = np.zeros(RATE // 3, np.float32)
    long = np.concatenate([part for text in SENTENCES for part in (clips[text], pause)])
    assert len(long) > 60 * RATE
    sounds = clips["Yes."][: int(0.3 * RATE)], long[: 7 * RATE], long
    together = await transcribe_with_mesh(mesh, [encode_audio(sound, RATE) for sound in sounds])
    # The same samples in other files, which the encoder has not cached.
    assert together == [
        (await transcribe_with_mesh(mesh, [encode_audio(s, RATE, "aiff", "pcm_s16be")]))[0] for s in sounds
    ]
    assert word_errors([" ".join(SENTENCES)], together[2:]) <= 0.05


async def test_every_common_format_gives_the_same_transcript(mesh):
    samples = decode_audio(QUESTION.read_bytes(), 24000)
    formats = [
        ("webm", "libopus"),
        ("mp4", "aac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("flac", "flac"),
        ("wav", "pcm_s24le"),
    ]
    files = [encode_audio(samples, 24000, *names, to_rate=48000, channels=2) for names in formats]
    assert set(await transcribe_with_mesh(mesh, files)) == {"What is the capital of France?"}


def test_the_second_voice_speaks_too(client):
    samples = soxr.resample(audio_of(client.speak(SENTENCES[1], voice=VOICES[1], seed=0)), 24000, RATE)
    assert word_errors(SENTENCES[1:2], transcribe_with_stock("openai/whisper-base", [samples])) <= 0.1
