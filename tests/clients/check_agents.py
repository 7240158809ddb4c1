"""OpenAI's Agents SDK: a text agent with a tool, a voice pipeline, and a realtime agent."""

import asyncio

import numpy as np
import pydantic
from agents import Agent, Runner, function_tool
from agents.realtime import RealtimeAgent, RealtimeRunner
from agents.voice import AudioInput, SingleAgentVoiceWorkflow, StreamedAudioInput, VoicePipeline

from question import QUESTION, REALTIME_URL, SPOKEN, TIMER

timers = []


@function_tool
def set_timer(minutes: int) -> str:
    """Start a timer."""
    timers.append(minutes)
    return f"The timer is set for {minutes} minutes."


class Capital(pydantic.BaseModel):
    country: str
    city: str


async def check_text():
    agent = Agent(name="Helper", tools=[set_timer])
    whole = await Runner.run(agent, TIMER)
    streamed = Runner.run_streamed(agent, TIMER)
    assert [event async for event in streamed.stream_events()]
    assert timers == [5, 5] and whole.final_output and streamed.final_output
    capital = (await Runner.run(Agent(name="Atlas", output_type=Capital), QUESTION)).final_output
    print("text:", whole.final_output, repr(capital))


async def check_voice():
    samples = np.frombuffer(SPOKEN, np.int16)
    microphone = StreamedAudioInput()
    await microphone.add_audio(samples)
    for audio in (AudioInput(samples), microphone):
        agent = Agent(name="Helper", instructions="Answer in one short sentence.")
        result = await VoicePipeline(workflow=SingleAgentVoiceWorkflow(agent)).run(audio)
        num_samples = 0
        async for event in result.stream():
            if event.type == "voice_stream_event_audio":
                num_samples += len(event.data)
            elif getattr(event, "event", "") == "turn_ended" and audio is microphone:
                await microphone.add_audio(None)
        assert "Paris" in result.total_output_text and num_samples > 12_000
        print("voice:", result.total_output_text)


async def converse(agent, begin, num_replies):
    num_bytes = 0
    async with await RealtimeRunner(agent).run(model_config={"url": REALTIME_URL}) as session:
        await begin(session)
        async for event in session:
            assert event.type != "error", event
            num_bytes += len(event.audio.data) if event.type == "audio" else 0
            num_replies -= event.type == "agent_end"
            if not num_replies:
                break
    assert num_bytes > 12_000
    print(f"realtime: {num_bytes / 48_000:.1f} s of speech")


async def main():
    await check_text()
    await check_voice()
    await converse(RealtimeAgent(name="Helper"), lambda session: session.send_audio(SPOKEN), 1)
    await converse(RealtimeAgent(name="Helper", tools=[set_timer]), lambda session: session.send_message(TIMER), 2)
    assert timers == [5, 5, 5]


asyncio.run(main())
