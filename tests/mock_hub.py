"""A Hugging Face hub on loopback, with a storage server of its own and faults to order."""

import hashlib
import json
import ssl
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

LARGE_SUFFIXES = (".safetensors", ".gguf", ".bin")


@dataclass
class Request:
    server: str  # "hub" or "storage"
    method: str
    file: str  # "" for the listing
    headers: dict[str, str]


@dataclass
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body to send before closing the connection
    hold: threading.Event | None = None  # at the cut, wait for this and then send the rest


Fault = Callable[[Reply], Reply]


def etag_of(name: str, content: bytes) -> str:
    if name.endswith(LARGE_SUFFIXES):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub:
    """Has one repository, org/model. Large files are redirected to storage, and small ones within the hub."""

    def __init__(self, files: dict[str, bytes], tls: ssl.SSLContext | None = None) -> None:
        self.files = dict(files)
        self.token: str | None = None  # if set, the repository is gated
        self.redirects = True
        self.obeys_ranges = True
        self.requests: list[Request] = []
        # By method and file. Each fault changes one reply that would have been the last of its redirects.
        self.faults: dict[tuple[str, str], list[Fault]] = defaultdict(list)
        self._servers: list[ThreadingHTTPServer] = []
        self.url = self._serve("hub", tls)
        self.storage_url = self._serve("storage", None)

    @property
    def commit(self) -> str:
        return hashlib.sha1(
            repr([(name, etag_of(name, data)) for name, data in self.files.items()]).encode()
        ).hexdigest()

    def fetched(self) -> set[str]:
        return {request.file for request in self.requests if request.method == "GET" and request.file}

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def _listing(self) -> Reply:
        info = {"id": "org/model", "sha": self.commit, "siblings": [{"rfilename": name} for name in self.files]}
        return Reply(body=json.dumps(info).encode())

    def _content(self, request: Request) -> Reply:
        content = self.files[request.file]
        etag = etag_of(request.file, content) if request.server == "hub" else "0" * 64
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": self.commit}
        if "range" not in request.headers or not self.obeys_ranges:
            return Reply(200, headers, content)
        start = int(request.headers["range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return Reply(206, headers, content[start:])

    def _resolve(self, request: Request) -> Reply:
        name = request.file
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return Reply(401, {"X-Error-Code": "GatedRepo"})
        if not self.redirects:
            return self._content(request)
        headers = {"X-Repo-Commit": self.commit, "X-Linked-Etag": f'"{etag_of(name, self.files[name])}"'}
        if not name.endswith(LARGE_SUFFIXES):
            return Reply(307, headers | {"Location": f"/content/{quote(name)}"}, b"moved")
        location = f"{self.storage_url}/content/{quote(name)}?signature=SECRET"
        return Reply(302, headers | {"Location": location, "X-Linked-Size": str(len(self.files[name]))}, b"moved")

    def _answer(self, server: str, method: str, path: str, headers: dict[str, str]) -> Reply:
        resolving = f"/org/model/resolve/{self.commit}/"
        name = path.removeprefix(resolving).removeprefix("/content/")
        request = Request(server, method, name if name in self.files else "", headers)
        self.requests.append(request)
        if path == "/api/models/org/model/revision/main":
            reply = self._listing()
        elif not request.file:
            reply = Reply(404)
        else:
            reply = self._resolve(request) if path.startswith(resolving) else self._content(request)
        faults = self.faults[method, request.file]
        return faults.pop(0)(reply) if faults and "Location" not in reply.headers else reply

    def _serve(self, name: str, tls: ssl.SSLContext | None) -> str:
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self) -> None:
                headers = {key.lower(): value for key, value in self.headers.items()}
                reply = answer(name, self.command, unquote(urlsplit(self.path).path), headers)
                self.send_response(reply.status)
                for key, value in ({"Content-Length": str(len(reply.body))} | reply.headers).items():
                    self.send_header(key, value)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(reply.body[: reply.cut_after])
                if reply.hold and reply.hold.wait(60):
                    self.wfile.write(reply.body[reply.cut_after :])
                self.close_connection = reply.cut_after is not None

            do_HEAD = do_GET

            def log_message(self, format: str, *args: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
