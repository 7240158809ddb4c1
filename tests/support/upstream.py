"""A stand-in for an OpenAI-compatible server, for the faults that a real one will not make on demand."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web

KEY = "sk-very-secret"
DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 7, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 3}}


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def ending(reason="stop"):
    return [delta(reason), {"choices": [], "usage": USAGE}, DONE]


def saying(*texts):
    return [*(delta(content=text) for text in texts), *ending()]


class Upstream:
    """`response_steps` is a list of steps, or a function from the request's body to one.

    A step is a chunk, raw bytes, a `(status, body)` refusal, an event to wait for, "cut", or "keep alive".
    A refusal may have headers as a third item.
    """

    def __init__(self):
        self.response_steps = saying("Hello.")
        self.model_list = {"data": [{"id": "listed-first"}]}
        self.bodies = []
        self.keys = []
        self.num_open = 0

    async def models(self, request):
        return web.json_response(self.model_list)

    async def chat(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.keys.append(request.headers.get("Authorization"))
        steps = self.response_steps(body) if callable(self.response_steps) else self.response_steps
        if isinstance(steps[0], tuple):
            status, answer, *headers = steps[0]
            if isinstance(answer, bytes):
                return web.Response(body=answer, status=status)
            return web.json_response(answer, status=status, headers=dict(*headers))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.num_open += 1
        try:
            await response.prepare(request)
            for step in steps:
                if step == "cut":
                    request.transport.abort()
                elif step == "keep alive":
                    while True:
                        await response.write(f"data: {json.dumps(delta(content=''))}\n\n".encode())
                        await asyncio.sleep(0.01)
                elif isinstance(step, threading.Event):
                    while not step.is_set():
                        await asyncio.sleep(0.01)
                else:
                    await response.write(step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode())
        finally:
            self.num_open -= 1
        return response


@contextmanager
def serve_upstream():
    upstream = Upstream()
    application = web.Application()
    application.add_routes([web.post("/v1/chat/completions", upstream.chat), web.get("/v1/models", upstream.models)])
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(start(), loop).result()
    upstream.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield upstream
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
