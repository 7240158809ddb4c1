"""Wyoming's client: speech, and its transcript."""

import asyncio
import os

from wyoming.asr import Transcribe, Transcript
from wyoming.client import AsyncClient
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize

from question import QUESTION


async def main():
    async with AsyncClient.from_uri(f"tcp://{os.environ['WYOMING']}") as client:
        await client.write_event(Describe().event())
        info = Info.from_event(await client.read_event())
        assert info.asr[0].installed and info.tts[0].voices
        await client.write_event(Synthesize(QUESTION).event())
        audio = [await client.read_event()]
        while audio[-1].type != "audio-stop":
            audio.append(await client.read_event())
        for event in (Transcribe(language="en").event(), *audio):
            await client.write_event(event)
        transcript = Transcript.from_event(await client.read_event()).text
    assert "capital of France" in transcript
    print(transcript)


asyncio.run(main())
