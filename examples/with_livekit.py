"""LiveKit's OpenAI plugin on voxmesh, with a WAV file in place of a room.

pip install livekit-agents livekit-plugins-openai, and start `voxmesh serve` first.
"""

import asyncio
import os
import wave
from pathlib import Path

from livekit import rtc
from livekit.agents import llm, utils
from livekit.plugins import openai

SERVER = {
    "base_url": os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    "api_key": os.environ.get("OPENAI_API_KEY", "unused"),
}
BRIEF = "Answer in one short sentence."


async def main():
    with wave.open(str(Path(__file__).with_name("question.wav"))) as file:
        pcm = file.readframes(-1) + bytes(48_000)  # a second of silence ends the turn
    speech = rtc.AudioFrame(pcm, 24000, 1, len(pcm) // 2)

    question = (await openai.STT(**SERVER).recognize(speech)).alternatives[0].text
    print("STT:", question)

    context = llm.ChatContext()
    context.add_message(role="system", content=BRIEF)
    context.add_message(role="user", content=question)
    answer = "".join([text async for text in openai.LLM(**SERVER).chat(chat_ctx=context).to_str_iterable()])
    print("LLM:", answer)
    print(f"TTS: {(await openai.TTS(**SERVER).synthesize(answer).collect()).duration:.1f} s of speech")

    async with utils.http_context.open():
        session, replies = openai.realtime.RealtimeModel(**SERVER).session(), asyncio.Queue()
        session.on("generation_created", replies.put_nowait)
        await session.update_instructions(BRIEF)
        session.push_audio(speech)
        async with asyncio.timeout(60):
            reply = await replies.get()
        async for message in reply.message_stream:
            text = "".join([piece async for piece in message.text_stream])
            seconds = sum([frame.duration async for frame in message.audio_stream])
            print(f"RealtimeModel: {text} ({seconds:.1f} s of speech)")
        await session.aclose()


asyncio.run(main())
