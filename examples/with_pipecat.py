"""Pipecat's OpenAI services on voxmesh, with a WAV file in place of a transport.

pip install "pipecat-ai[openai]", and start `voxmesh serve` first.
"""

import asyncio
import os
import wave
from pathlib import Path

from loguru import logger
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner

URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
KEY = os.environ.get("OPENAI_API_KEY", "unused")
BRIEF = "Answer in one short sentence."


class Speaker(FrameProcessor):
    """Keeps what reaches the end of the pipeline."""

    def __init__(self):
        super().__init__()
        self.frames = asyncio.Queue()

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        self.frames.put_nowait(frame)
        await self.push_frame(frame, direction)


async def run(services, *turns):
    """A turn is the frames to send, and the kind of frame that ends its answer."""
    speaker, runner = Speaker(), WorkerRunner()
    worker = PipelineWorker(Pipeline([*services, speaker]), params=PipelineParams(audio_in_sample_rate=24000))
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    for inputs, last in turns:
        await worker.queue_frames(inputs)
        heard = [await speaker.frames.get()]
        while not isinstance(heard[-1], last):
            async with asyncio.timeout(60):
                heard.append(await speaker.frames.get())
        text = "".join(f.text for f in heard if isinstance(f, frames.TranscriptionFrame | frames.TTSTextFrame))
        seconds = sum(f.num_frames / f.sample_rate for f in heard if isinstance(f, frames.TTSAudioRawFrame))
        print(f"{type(services[0]).__name__}: {text!r}, {seconds:.1f} s of speech")
    await worker.cancel()
    await running
    return text


async def main():
    with wave.open(str(Path(__file__).with_name("question.wav"))) as file:
        speech = frames.InputAudioRawFrame(file.readframes(-1) + bytes(48_000), 24000, 1)
    turn = [frames.VADUserStartedSpeakingFrame(), speech, frames.VADUserStoppedSpeakingFrame()]
    question = await run([OpenAISTTService(base_url=URL, api_key=KEY)], (turn, frames.TranscriptionFrame))

    context = frames.LLMContextFrame(LLMContext([{"role": "user", "content": question}]))
    thinker = OpenAILLMService(base_url=URL, api_key=KEY, settings=OpenAILLMService.Settings(system_instruction=BRIEF))
    services = [thinker, OpenAITTSService(base_url=URL, api_key=KEY)]
    await run(services, ([context], frames.LLMFullResponseEndFrame))

    hearing = events.InputAudioTranscription(model="gpt-4o-transcribe", prompt="Questions of geography.")
    session = events.SessionProperties(audio=events.AudioConfiguration(input=events.AudioInput(transcription=hearing)))
    live = OpenAIRealtimeLLMService(
        base_url=URL.replace("http", "ws", 1) + "/realtime",
        api_key=KEY,
        settings=OpenAIRealtimeLLMService.Settings(system_instruction=BRIEF, session_properties=session),
    )
    greeting = frames.LLMContextFrame(LLMContext([{"role": "user", "content": "Hello."}]))
    await run([live], ([greeting], frames.LLMFullResponseEndFrame), ([speech], frames.LLMFullResponseEndFrame))


logger.remove()
logger.add(print, level="WARNING")
asyncio.run(main())
