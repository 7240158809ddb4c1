"""Speech, transcription and a live call with the `openai` package. Start `voxmesh serve` first."""

import base64
import os

from openai import OpenAI

URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
api = OpenAI(base_url=URL, api_key=os.environ.get("OPENAI_API_KEY", "unused"))

speech = {"model": "tts-1", "voice": "alloy", "input": "Please tell me the capital of France."}
mp3 = api.audio.speech.create(**speech).content
print("heard:", api.audio.transcriptions.create(model="whisper-1", file=mp3).text)

clip = {"data": base64.b64encode(mp3).decode(), "format": "mp3"}
reply = (
    api.chat.completions.create(
        model="gpt-audio",
        messages=[{"role": "user", "content": [{"type": "input_audio", "input_audio": clip}]}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
        max_tokens=24,
    )
    .choices[0]
    .message.audio
)
print("chat:", reply.transcript)
with open("reply.wav", "wb") as file:
    file.write(base64.b64decode(reply.data))

microphone = api.audio.speech.create(**speech, response_format="pcm").content + bytes(48_000)  # a second of silence
with api.realtime.connect(model="gpt-realtime") as call:
    call.session.update(session={"type": "realtime", "max_output_tokens": 24})
    call.input_audio_buffer.append(audio=base64.b64encode(microphone).decode())
    print("live:", next(event.transcript for event in call if event.type == "response.output_audio_transcript.done"))
