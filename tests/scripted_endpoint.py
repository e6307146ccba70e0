"""An HTTP server whose every answer a test decides, for replies that no sound server gives."""

import itertools
import json
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Visit:
    method: str
    path: str  # with the query
    headers: Mapping[str, str]
    body: Any
    client_port: int = 0


@dataclass
class Answer:
    pieces: Iterable[str]  # each is sent as one HTTP chunk, as soon as it is there
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    cut: bool = False  # the connection closes in place of the last chunk


Script = Callable[[Visit], Answer]
NOT_FOUND = Answer([], 404)


def event(document: Any) -> str:
    return f"data: {json.dumps(document)}\n\n"


WORD = event({"choices": [{"delta": {"content": "word"}}]})
ENDING = event({"choices": [{"delta": {}, "finish_reason": "stop"}]}) + "data: [DONE]\n\n"
STREAM = Answer([WORD, WORD, ENDING], headers={"Content-Type": "text/event-stream"})


def on_post(script: Script) -> Script:
    return lambda visit: script(visit) if visit.method == "POST" else NOT_FOUND


@contextmanager
def scripted_endpoint(
    script: Script, tls: ssl.SSLContext | None = None, address: tuple[str, int] = ("127.0.0.1", 0)
) -> Iterator[tuple[str, list[Visit]]]:
    """Gives the URL, and the list of requests so far."""
    visits: list[Visit] = []
    stopped = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(OSError):  # the client may hang up
                super().handle()

        def do_POST(self) -> None:
            if stopped.is_set():
                raise ConnectionAbortedError("a kept connection does not outlive the endpoint")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            visit = Visit(
                self.command, self.path, dict(self.headers), json.loads(body or "null"), self.client_address[1]
            )
            visits.append(visit)
            answer = script(visit)
            self.send_response(answer.status)
            for name, value in {**answer.headers, "Transfer-Encoding": "chunked"}.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in itertools.chain(answer.pieces, [] if answer.cut else [""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece.encode()), piece.encode()))
            self.close_connection = answer.cut

        do_GET = do_POST

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(address, Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://{address[0]}:{server.server_port}", visits
        finally:
            stopped.set()
            server.shutdown()
