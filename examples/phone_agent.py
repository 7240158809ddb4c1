"""A phone agent in 8 kHz mu-law: a disclosure, a greeting, a tool and a read-back. Start `voxmesh serve` first.

The caller is synthetic, and call.ulaw gets the agent's side. On a real line, append each packet that the carrier
sends, pass each audio delta back, and empty the carrier's buffer at `input_audio_buffer.speech_started`.
"""

import base64
import json
import os
import time

from openai import OpenAI

URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
api = OpenAI(base_url=URL, api_key=os.environ.get("OPENAI_API_KEY", "unused"))
MU_LAW = {"type": "audio/pcmu"}
BYTES_PER_SECOND = 8000
BOOK = {
    "type": "function",
    "name": "book_table",
    "description": "Book a table.",
    "parameters": {"type": "object", "properties": {"people": {"type": "integer"}}, "required": ["people"]},
}
SESSION = {
    "type": "realtime",
    "instructions": "You take bookings for a restaurant.",
    "audio": {"input": {"format": MU_LAW, "turn_detection": {"type": "semantic_vad"}}, "output": {"format": MU_LAW}},
    "tools": [BOOK],
    "tool_choice": "required",  # the default thinker is too small to decide that well
    "parallel_tool_calls": False,
}


def play_response(call, line):
    """Returns its items, once the caller has heard it."""
    seconds = 0
    for event in call:
        if event.type == "response.output_audio.delta":
            seconds += line.write(base64.b64decode(event.delta)) / BYTES_PER_SECOND
        elif event.type == "response.output_audio_transcript.done":
            print("agent:", event.transcript)
        elif event.type == "response.done":
            time.sleep(seconds)
            return event.response.output
        elif event.type == "error":
            raise SystemExit(event.error.message)


request = "I would like to book a table for four people."
caller = api.audio.speech.create(model="tts-1", voice="alloy", input=request, response_format="pcmu").content

with api.realtime.connect(model="gpt-realtime") as call, open("call.ulaw", "wb") as line:
    call.session.update(session=SESSION)
    call.response.create(response={"say": "This call is recorded.", "interruptible": False})
    play_response(call, line)
    call.response.create(response={"say": "How can I help?"})
    play_response(call, line)

    silence = b"\xff" * BYTES_PER_SECOND
    call.input_audio_buffer.append(audio=base64.b64encode(caller + silence).decode())
    booking = play_response(call, line)[-1]
    people = json.loads(booking.arguments)["people"]
    reference = "482913"
    output = json.dumps({"reference": reference})
    call.conversation.item.create(item={"type": "function_call_output", "call_id": booking.call_id, "output": output})
    call.response.create(response={"say": f"A table for {people}. Your code is {reference}."})
    play_response(call, line)
