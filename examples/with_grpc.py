"""A live conversation over gRPC, with synthetic speech as its microphone. Start `voxmesh serve` first."""

import os

from voxmesh import Client, save_wav

with Client(os.environ.get("VOXMESH_SERVER", "127.0.0.1:50051")) as client:
    microphone = (event.audio for event in client.speak("Please tell me the capital of France."))
    pcm = b""
    for event in client.converse(microphone, instructions="Answer briefly.", max_tokens=24):
        print(event.reply.text or event.error.message, end="", flush=True)
        pcm += event.reply.audio
    print()
    save_wav("reply.wav", pcm)
