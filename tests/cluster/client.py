"""Runs in a pod, and calls the gateway through its Service. Each line of input names a method of `Client`, as JSON."""

import asyncio
import base64
import json
import sys
import time
import traceback

import aiohttp

GATEWAY = "http://voxmesh-gateway:8000/v1"
SPEECH = {"model": "tts-1", "voice": "alloy", "seed": 1, "response_format": "pcm"}


def encoded(pcm):
    return base64.b64encode(pcm).decode()


class Socket:
    """It reads all the time, as a real client does, so that the server's pings are answered."""

    def __init__(self, socket):
        self._socket, self._events = socket, asyncio.Queue()
        self._reader = asyncio.create_task(self._read())
        self.seen = []

    async def _read(self):
        async for message in self._socket:
            self._events.put_nowait(message.json())
        self._events.put_nowait({"type": "error", "closed": self._socket.close_code})

    async def send(self, kind, **fields):
        await self._socket.send_json({"type": kind, **fields})

    async def until(self, kind):
        while True:
            self.seen.append(event := await self._events.get())
            assert event["type"] not in ("error", "speech.failed"), event
            if event["type"] == kind:
                return event

    def take_audio(self, kind, field):
        events, self.seen = self.seen, []
        return encoded(b"".join(base64.b64decode(event[field]) for event in events if event["type"] == kind))

    async def close(self):
        await self._socket.close()


class Client:
    def __init__(self):
        self._key = ""
        # Every request has a new connection, so it is routed by the Service's endpoints of that moment.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True), timeout=aiohttp.ClientTimeout()
        )

    @property
    def _headers(self):
        return {"Authorization": f"Bearer {self._key}"}

    async def _post(self, path, body):
        response = await self._session.post(GATEWAY + path, json=body, headers=self._headers)
        assert response.status == 200, (response.status, await response.text())
        return response

    async def use_key(self, key):
        self._key = key

    async def status(self):
        async with self._session.get(f"{GATEWAY}/status", headers=self._headers) as response:
            return {"http_status": response.status} | await response.json()

    async def say(self, text):
        async with await self._post("/audio/speech", SPEECH | {"input": text}) as response:
            return encoded(await response.read())

    async def begin_reply(self, part):
        """Asks for a streamed, spoken reply to one content part, and returns when its first event has come."""
        body = {
            "model": "cascade",
            "messages": [{"role": "user", "content": [part]}],
            "modalities": ["text", "audio"],
            "audio": {"voice": "alloy", "format": "pcm16"},
            "stream": True,
            "temperature": 0,
            "seed": 1,
            "max_tokens": 8,
        }
        response = await self._post("/chat/completions", body)
        self._reply = asyncio.create_task(self._read_reply(await response.content.readline(), response))

    async def _read_reply(self, first_line, response):
        *lines, last = (first_line + await response.read()).strip().split(b"\n\n")
        assert last == b"data: [DONE]", last
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
        deltas = [choice["delta"].get("audio", {}) for chunk in chunks for choice in chunk["choices"]]
        pcm = b"".join(base64.b64decode(delta.get("data", "")) for delta in deltas)
        return {"audio": encoded(pcm), "text": "".join(delta.get("transcript", "") for delta in deltas)}

    async def end_reply(self):
        return await self._reply

    async def begin_speech(self):
        """Sends half a text and waits for audio. The request then stays open on the stages until `end_speech`."""
        self._speech = Socket(await self._session.ws_connect(f"{GATEWAY}/audio/speech", headers=self._headers))
        await self._speech.send("speech.start", **SPEECH)
        await self._speech.send("speech.text", text="Hello there. And ")
        await self._speech.until("speech.audio.delta")

    async def end_speech(self):
        await self._speech.send("speech.end", text="goodbye.")
        await self._speech.until("speech.audio.done")
        await self._speech.close()
        return self._speech.take_audio("speech.audio.delta", "audio")

    async def open_call(self):
        self._call = Socket(await self._session.ws_connect(f"{GATEWAY}/realtime", headers=self._headers))
        await self._call.until("session.created")

    async def say_in_call(self, text):
        await self._call.send("response.create", response={"say": text})
        response = (await self._call.until("response.done"))["response"]
        assert response["status"] == "completed", response
        return {
            "audio": self._call.take_audio("response.output_audio.delta", "delta"),
            "id": response["output"][0]["id"],
        }

    async def recall(self, item_id):
        await self._call.send("conversation.item.retrieve", item_id=item_id)
        return (await self._call.until("conversation.item.retrieved"))["item"]["content"][0]["transcript"]

    async def close_call(self):
        await self._call.close()

    async def begin_traffic(self):
        """Asks for one word again and again, with pauses that leave most of the CPU to the pods that are starting."""
        self._outcomes, self._stop = [], asyncio.Event()
        self._traffic = asyncio.create_task(self._send_traffic())

    async def _send_traffic(self):
        while not self._stop.is_set():
            started_at = time.monotonic()
            try:
                self._outcomes.append("ok" if await self.say("No.") else "no audio")
            except (AssertionError, aiohttp.ClientError) as error:
                self._outcomes.append(repr(error))
            await asyncio.sleep(min(20, max(0.2, 2 * (time.monotonic() - started_at))))

    async def end_traffic(self):
        self._stop.set()
        await self._traffic
        return self._outcomes


async def main():
    client = Client()
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, arguments = json.loads(line)
        try:
            answer = {"result": await getattr(client, method)(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


asyncio.run(main())
