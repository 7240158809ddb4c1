"""LiveKit: an agent's session with a tool, through chat, Responses and Realtime. The example covers speech."""

import asyncio

from livekit.agents import Agent, AgentSession, function_tool, utils
from livekit.plugins import openai

from question import TIMER, URL


async def check(model):
    timers = []

    @function_tool
    async def set_timer(minutes: int) -> str:
        """Start a timer."""
        timers.append(minutes)
        return f"The timer is set for {minutes} minutes."

    async with AgentSession(llm=model) as session, asyncio.timeout(60):
        await session.start(Agent(instructions="You are a helpful assistant.", tools=[set_timer]))
        result = await session.run(user_input=TIMER)
    answer = result.events[-1].item.text_content
    assert timers == [5] and answer
    print(f"{type(model).__module__}: {answer}")


async def main():
    async with utils.http_context.open():
        await check(openai.LLM())
        await check(openai.responses.LLM(base_url=URL))
        await check(openai.realtime.RealtimeModel(base_url=URL))


asyncio.run(main())
