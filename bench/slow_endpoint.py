"""An OpenAI chat endpoint that is slow by its mechanisms, and a proxy that delays another. Times are seconds."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


@asynccontextmanager
async def listening(handler: Handler) -> AsyncIterator[str]:
    """Serves on a free port of loopback, and gives the URL."""

    async def quietly(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await handler(reader, writer)
        writer.close()

    server = await asyncio.start_server(quietly, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


def delaying_proxy(port: int, delay: float) -> Handler:
    """Passes bytes to a port of loopback and back, each way half the delay late."""

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(1 << 16):
            asyncio.get_running_loop().call_later(delay / 2, writer.write, data)
        await asyncio.sleep(delay / 2 + 0.001)
        writer.close()

    async def handler(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    return handler


@dataclass
class Job:
    unread: int
    unwritten: int
    tokens: asyncio.Queue[float] = field(default_factory=asyncio.Queue)  # when each was written
    writing: bool = False
    admitted: float = 0


@dataclass
class SlowEndpoint:
    """Continuous batching in real time. A word is a token."""

    step: float = 0.01
    per_token: float = 0.0001  # of a prompt
    chunk: int = 128  # prompt tokens in a step that also writes replies
    slots: int = 32
    round_trip: float = 0
    buffers: bool = False
    retrieval: float = 0
    wake: float = 0  # to load the model: at first, and after `sleeps_after` without work
    sleeps_after: float = 0.4
    failures: float = 0
    timings: bool = False
    dice: random.Random = field(default_factory=random.Random)
    jobs: list[Job] = field(default_factory=list)
    engine: asyncio.Task[None] | None = None
    worked: float = float("-inf")

    async def work(self) -> None:
        if time.monotonic() - self.worked > self.sleeps_after:
            await asyncio.sleep(self.wake)
        while running := self.jobs[: self.slots]:
            streams = sum(job.writing for job in running)
            budget = room = self.chunk if streams else max(self.chunk, 2048)
            for job in running:
                job.admitted = job.admitted or time.monotonic()
                read = min(room, job.unread)
                job.unread -= read
                room -= read
            seconds = self.step * (1 + 0.03 * streams) + (budget - room) * self.per_token
            await asyncio.sleep(seconds * self.dice.lognormvariate(0, 0.05))
            for job in running:
                if job.unread == 0:
                    job.writing = True
                    job.unwritten -= 1
                    job.tokens.put_nowait(time.monotonic())
            self.jobs = [job for job in self.jobs if job.unwritten > 0]
        self.worked = time.monotonic()

    async def generate(self, prompt: int, output: int) -> AsyncIterator[dict[str, Any]]:
        job = Job(prompt, output)
        self.jobs.append(job)
        if not self.engine or self.engine.done():
            self.engine = asyncio.create_task(self.work())
        written = []
        for _ in range(output):
            written.append(await job.tokens.get())
            yield {"choices": [{"index": 0, "delta": {"content": " word"}}]}
        last: dict[str, Any] = {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
        last["usage"] = {"prompt_tokens": prompt, "completion_tokens": output}
        if self.timings:
            last["timings"] = {"cache_n": 0, "prompt_n": prompt, "predicted_n": output}
            last["timings"]["prompt_ms"] = 1000 * (written[0] - job.admitted)
            last["timings"]["predicted_ms"] = 1000 * (written[-1] - written[0])
        yield last

    async def chat(self, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        retrieval = self.retrieval * self.dice.lognormvariate(0, 0.15)
        await asyncio.sleep(retrieval)
        stage = f"Server-Timing: retrieval;dur={1000 * retrieval:.1f}\r\n" if self.timings and retrieval else ""
        head = f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n{stage}\r\n"
        unsent = head.encode()
        prompt = sum(len(str(message["content"]).split()) + 3 for message in request["messages"])
        async for event in self.generate(prompt, request["max_tokens"]):
            data = f"data: {json.dumps(event)}\n\n".encode()
            unsent += b"%x\r\n%s\r\n" % (len(data), data)
            if not self.buffers and not writer.is_closing():
                writer.write(unsent)
                unsent = b""
        writer.write(unsent + b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def answer(status: str, document: Any) -> None:
            text = json.dumps(document)
            head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n"
            writer.write((head + text).encode())

        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
            length = next((int(line.split(":")[1]) for line in lines if line.startswith("content-length:")), 0)
            body = await reader.readexactly(length)
            await asyncio.sleep(self.round_trip)
            if "/v1/models" in first:
                answer("200 OK", {"data": [{"id": "slow"}]})
            elif "/v1/chat/completions" not in first:
                answer("404 Not Found", {"error": {"message": "no such route"}})
            elif self.dice.random() < self.failures and self.engine:
                answer("500 Internal Server Error", {"error": {"message": "a worker died"}})
            else:
                await self.chat(json.loads(body), writer)
