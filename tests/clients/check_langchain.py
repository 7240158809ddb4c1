"""LangChain: structured output in each of its ways, and tools, through chat and through Responses."""

import pydantic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from question import QUESTION, TIMER


class Capital(pydantic.BaseModel):
    """A country and its capital."""

    country: str
    city: str


@tool
def set_timer(minutes: int) -> str:
    """Start a timer."""
    return f"The timer is set for {minutes} minutes."


for model in (ChatOpenAI(model="cascade"), ChatOpenAI(model="cascade", use_responses_api=True)):
    assert "Paris" in "".join(chunk.text for chunk in model.stream(QUESTION))
    for method in ("json_schema", "function_calling"):
        capital = model.with_structured_output(Capital, method=method).invoke(QUESTION)
        assert isinstance(capital, Capital)
    with_tools = model.bind_tools([set_timer])
    reply = with_tools.invoke(TIMER)
    [call] = reply.tool_calls
    assert call["args"] == {"minutes": 5}
    answer = with_tools.invoke([("user", TIMER), reply, set_timer.invoke(call)])
    assert answer.text
    print(repr(capital), answer.text)
