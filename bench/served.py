"""Starts `miser serve` or `miser edge` on a free port of loopback, and times streamed replies."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Reply:
    sent: float
    arrivals: list[float]  # of the chunks with text, on the same clock
    text: str
    timings: dict[str, float]

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass(frozen=True)
class Served:
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def post(self, path: str, body: dict[str, Any], key: str = "none") -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {key}"})
        return connection

    def tokenize(self, text: str, key: str = "none") -> list[int]:
        with closing(self.post("/tokenize", {"content": text}, key)) as connection:
            return list(json.load(connection.getresponse())["tokens"])

    def generate(self, prompt: str | list[int] | list[dict[str, str]], key: str = "none", **fields: Any) -> Reply:
        """Greedy, unless the fields say otherwise. Text is a user's message; token ids are a raw prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = isinstance(messages[0], dict)
        body = {"messages": messages} if chat else {"prompt": prompt}
        path = "/v1/chat/completions" if chat else "/v1/completions"
        timings: dict[str, float] = {}
        sent, arrivals, text = time.perf_counter(), [], ""
        with closing(self.post(path, {**body, "stream": True, "temperature": 0, **fields}, key)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"status {response.status}: {response.read().decode()}")
            for line in response:
                now = time.perf_counter()
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line[6:])
                timings = chunk.get("timings", timings)
                choice = (chunk["choices"] or [{}])[0]
                if piece := choice.get("delta", {}).get("content") if chat else choice.get("text"):
                    arrivals.append(now)
                    text += piece
        return Reply(sent, arrivals, text, timings)


@contextmanager
def served(miser: Path, *arguments: object, verb: str = "serve") -> Iterator[Served]:
    command = [str(word) for word in (miser, verb, *arguments, "--port=0", "--no-log-requests")]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (ready := re.search(r"ready at .*:(\d+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(text)
                time.sleep(0.05)
            yield Served(int(ready[1]), process.pid)
        finally:
            process.kill()
