"""`miser watch` and the readers of traces, fed by OpenTelemetry's own Python SDK."""

import gzip
import io
import json
import signal
import socket
import struct
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from google.protobuf import json_format
from google.rpc.status_pb2 import Status
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from running_server import PATIENCE, Server

TARGET = "--slo=total.p95=1s"
PROTOBUF = {"Content-Type": "application/x-protobuf"}
JSON = {"Content-Type": "application/json"}
STAGE = "search \x1b[2J<b>é"
REQUESTS = 80


@pytest.fixture(scope="module")
def spans():
    """Of an application whose search takes 2 s in every fourth request. The times are made up, in whole µs."""
    provider, finished = TracerProvider(resource=Resource({"service.name": "shop"})), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(finished))
    tracer = provider.get_tracer("test")
    for i in range(REQUESTS):
        start = 1_700_000_000_000_000_000 + i * 5_000_000_000
        found = start + (2_000_000_000 if i % 4 == 0 else 50_000_000) + i * 1_000_000
        root = tracer.start_span("POST /ask", kind=trace.SpanKind.SERVER, start_time=start)
        inside = trace.set_span_in_context(root)
        question = f"what does the lighthouse keeper do on day {i}"
        search = {"openinference.span.kind": "RETRIEVER", "input.value": question}
        tracer.start_span(STAGE, inside, attributes=search, start_time=start).end(found)
        call = {
            "openinference.span.kind": "LLM",
            "llm.model_name": "m",
            "llm.prompts": ["Be brief.", question],
            "llm.token_count.prompt": 300 + i,
            "llm.token_count.completion": 20,
        }
        chat = tracer.start_span("chat", inside, attributes=call, start_time=found)
        chat.add_event("First Token Stream Event", timestamp=found + 100_000_000)
        chat.end(found + 300_000_000)
        root.end(found + 301_000_000)
    return finished.get_finished_spans()


class Watcher(Server):
    def post(self, body, headers, path="/v1/traces"):
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + path, body, headers), timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers["Content-Type"], reply.read()

    def end(self, how=signal.SIGINT):
        self.process.send_signal(how)
        printed = self.process.communicate(timeout=PATIENCE)[0].decode()
        return self.process.returncode, printed


@contextmanager
def watching(miser, folder, *flags):
    log, command = folder / "watch.log", [miser, "watch", "--port=0", TARGET, *flags]
    with log.open("wb") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
        try:
            yield Watcher(process, log)
        finally:
            process.kill()


def isolate(miser, path):
    done = subprocess.run([miser, "isolate", path, TARGET, "--json"], capture_output=True, text=True, check=False)
    assert done.returncode == 3, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("compression", "keep_text"), [("none", False), ("gzip", True), ("deflate", False)])
def test_one_variable_is_the_whole_setup(miser, spans, tmp_path, monkeypatch, compression, keep_text):
    saved = tmp_path / "spans.jsonl"
    with watching(miser, tmp_path, "--json", "-o", saved, *["--keep-text"] * keep_text) as watcher:
        monkeypatch.setenv(*watcher.await_log(r"with (OTEL_EXPORTER_OTLP_ENDPOINT=\S+)\n").split("="))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
        exporter = OTLPSpanExporter()
        # The roots come before their children.
        for batch in (spans[2::3], spans[0::3], spans[1::3]):
            assert exporter.export(batch) == SpanExportResult.SUCCESS
        status, printed = watcher.end(signal.SIGTERM if keep_text else signal.SIGINT)
    result = json.loads(printed)
    assert (status, result["cause"], result["stage"], result["traces"]) == (3, "application", STAGE, REQUESTS)
    assert isolate(miser, saved) == result
    assert ("lighthouse" in saved.read_text(), saved.stat().st_mode & 0o077 == 0) == (keep_text, keep_text)


def test_the_diagnosis_shows_while_it_runs_and_names_stay_text(miser, spans, tmp_path):
    with watching(miser, tmp_path, "--window=60") as watcher:
        body = json_format.MessageToJson(encode_spans(spans)).encode()
        assert watcher.post(gzip.compress(body), {**JSON, "Content-Encoding": "gzip"}) == (
            200,
            "application/json",
            b"{}",
        )
        watcher.await_log("(search )")
        status, printed = watcher.end()
    assert status == 3 and "<b>é" in printed and "20 earlier traces" in printed
    assert "\x1b" not in printed + watcher.log.read_text()


def test_every_form_of_a_file_gives_one_diagnosis(miser, spans, tmp_path):
    def console(**options):
        out = io.StringIO()
        ConsoleSpanExporter(out=out, **options).export(spans)
        return out.getvalue().encode()

    halves = [encode_spans(half).SerializeToString() for half in (spans[:100], spans[100:])]
    forms = {
        "request": encode_spans(spans).SerializeToString(),
        "requests": b"".join(halves),
        "framed": b"".join(struct.pack(">I", len(half)) + half for half in halves),
        "json": json_format.MessageToJson(encode_spans(spans)).encode(),
        "console": console(),
        "log": console(formatter=lambda span: f'INFO: "GET /" 200\r\napp | {span.to_json(indent=None)}\r\n'),
    }
    results = {}
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        results[name] = isolate(miser, tmp_path / name)
        assert results[name].pop("format") == ("OpenTelemetry console" if name in ("console", "log") else "OTLP")
    assert results["request"]["stage"] == STAGE
    assert all(result == results["request"] for result in results.values())


def test_replies_follow_the_specification(miser, spans, tmp_path):
    request = encode_spans(spans[:3])
    request.resource_spans[0].scope_spans[0].spans.add(name="no ids")
    body = request.SerializeToString()
    with watching(miser, tmp_path, "--max-body=64KiB") as watcher:
        assert watcher.post(b"", PROTOBUF) == (200, "application/x-protobuf", b"")
        assert watcher.post(b"anything", PROTOBUF, "/v1/metrics")[0] == 200
        status, _, reply = watcher.post(body, PROTOBUF, "/api/public/otel/v1/traces")
        assert (status, ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans) == (200, 1)
        packed = {**PROTOBUF, "Content-Encoding": "gzip"}
        for status, words, *sent in [
            (400, "not OTLP's protobuf", body[:-9], PROTOBUF),
            (400, "cut short", gzip.compress(body)[:-9], packed),
            (413, "--max-body", gzip.compress(bytes(1 << 20)), packed),
            (415, "zstd", body, {**PROTOBUF, "Content-Encoding": "zstd"}),
            (404, "/v1/traces", body, PROTOBUF, "/"),
            (403, "--allow-origin", body, {**PROTOBUF, "Origin": "https://site.example"}),
            (403, "--allow-host", body, {**PROTOBUF, "Host": "site.example"}),
        ]:
            reply = watcher.post(*sent)
            assert reply[:2] == (status, "application/x-protobuf") and words in Status.FromString(reply[2]).message
        assert watcher.post(b"{", JSON)[:2] == (400, "application/json")
        assert watcher.post(body, {"Content-Type": "text/plain"})[0] == 415
        assert watcher.post(None, JSON)[0] == 405
        with socket.create_connection(("127.0.0.1", watcher.port)) as grpc:
            grpc.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            watcher.await_log("(OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf)")


def test_it_needs_a_key_beyond_loopback(miser, spans, tmp_path, monkeypatch):
    done = subprocess.run([miser, "watch", "--host=0.0.0.0", "--port=0"], capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "needs an API key" in done.stderr
    with watching(miser, tmp_path, "--api-key=s3cret") as watcher:
        assert watcher.post(b"", PROTOBUF)[0] == 401
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-api-key=s3cret")
        assert OTLPSpanExporter(watcher.url + "/v1/traces").export(spans[:3]) == SpanExportResult.SUCCESS


def test_without_spans_it_fails_and_leaves_an_older_file(miser, tmp_path):
    saved = tmp_path / "spans.jsonl"
    saved.write_text("older")
    command = [miser, "watch", "--port=0", "--duration=1ms", "-o", saved]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "no spans came" in done.stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == ["older"]
