"""LiteLLM: chat with a tool and with a schema, Responses, speech and transcription."""

import json

import litellm
import pydantic

from question import QUESTION, TIMER

MODEL = "openai/cascade"
PARAMETERS = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
TOOLS = [
    {"type": "function", "function": {"name": "set_timer", "description": "Start a timer.", "parameters": PARAMETERS}}
]


class Capital(pydantic.BaseModel):
    country: str
    city: str


asked = [{"role": "user", "content": QUESTION}]
chunks = litellm.completion(MODEL, asked, stream=True)
assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
capital = Capital.model_validate_json(
    litellm.completion(MODEL, asked, response_format=Capital).choices[0].message.content
)
assert "Paris" in litellm.responses(model=MODEL, input=QUESTION).output_text

messages = [{"role": "user", "content": TIMER}]
reply = litellm.completion(MODEL, messages, tools=TOOLS).choices[0].message
[call] = reply.tool_calls
assert json.loads(call.function.arguments) == {"minutes": 5}
messages += [reply, {"role": "tool", "tool_call_id": call.id, "name": "set_timer", "content": "The timer is set."}]
answer = litellm.completion(MODEL, messages, tools=TOOLS).choices[0].message.content
assert answer

litellm.speech(model=MODEL, voice="alloy", input=QUESTION).write_to_file("question.mp3")
with open("question.mp3", "rb") as file:
    assert "capital of France" in litellm.transcription(model=MODEL, file=file).text
print(repr(capital), answer)
