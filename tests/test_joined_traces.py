"""A run joined to the traces of its requests, which OpenTelemetry's own SDK records."""

import gzip
import json
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

HOUR_NS = 3_600_000_000_000
ROUTE = ['--body-template={"question": "{{prompt}}"}', "--text-pointer=/text", "--cold-requests=0"]


@contextmanager
def application(
    processor, search=0.01, reply=0.05, workers=None, middleware=0, buffers=False, propagates=True, ends_early=False
):
    """Searches, and streams a model's reply. Its clock is an hour ahead. Yields its URL."""
    provider = TracerProvider()
    provider.add_span_processor(processor)
    tracer, pool = provider.get_tracer("test"), threading.Semaphore(workers) if workers else nullcontext()

    def now():
        return time.time_ns() + HOUR_NS

    @contextmanager
    def span(name, **options):
        with tracer.start_as_current_span(name, start_time=now(), end_on_exit=False, **options) as started:
            yield started
        started.end(now())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            caller = propagate.extract(self.headers) if propagates else None
            time.sleep(middleware)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            if buffers:
                assert "gzip" in self.headers["Accept-Encoding"]
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            event, held = b'data: {"text": "word "}\n\n', b""
            if ends_early:  # as Flask's span does, before its generator runs
                with span("POST /ask", context=caller, kind=trace.SpanKind.SERVER):
                    caller = None
            with pool, span("POST /ask", context=caller, kind=trace.SpanKind.SERVER) as root:
                with span("search", attributes={"openinference.span.kind": "RETRIEVER"}):
                    time.sleep(search)
                with span("chat m", attributes={"gen_ai.operation.name": "chat"}) as chat:
                    time.sleep(0.01)
                    chat.add_event("first_token", timestamp=now())
                    root.add_event("first_token", timestamp=now())
                    if buffers:
                        held = event
                    else:
                        self.wfile.write(event)
                    time.sleep(reply)
            self.wfile.write(gzip.compress(held + event) if buffers else event)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/ask"
        server.shutdown()
    provider.shutdown()


def call(miser, *arguments):
    return subprocess.run([miser, *arguments], capture_output=True, text=True, check=False)


def joined(miser, folder, slo, load, **faults):
    finished, run, spans = InMemorySpanExporter(), folder / "run.json", folder / "spans.pb"
    with application(SimpleSpanProcessor(finished), **faults) as url:
        measured = call(miser, "measure", url, *ROUTE, *load, "-o", run)
    assert measured.returncode == 0, measured.stderr
    spans.write_bytes(encode_spans(finished.get_finished_spans()).SerializeToString())
    done = call(miser, "isolate", run, spans, f"--slo={slo}", "--json")
    assert done.returncode == 3, done.stderr
    return json.loads(done.stdout), json.loads(run.read_text())["summary"]


def test_a_wait_for_the_web_servers_workers_is_a_queue_that_the_traces_alone_do_not_show(miser, tmp_path):
    said, summary = joined(miser, tmp_path, "total.p95=300ms", ["--rate=40", "--requests=40"], workers=1)
    assert (said["cause"], said["stage"]) == ("queue", "POST /ask")
    assert abs(said["measured"] - summary["total_ms"]["p95"]) < 0.1
    assert said["actions"][0]["lever"] == "more_slots"
    assert said["actions"][0]["predicted_ms"] < summary["total_ms"]["p95"] / 2


def test_a_compressor_that_holds_the_stream_back_is_the_network(miser, tmp_path):
    load = ["--rate=20", "--requests=20", "-H", "Accept-Encoding: gzip"]
    said, summary = joined(miser, tmp_path, "ttft.p95=300ms", load, reply=0.8, buffers=True)
    assert said["cause"] == "network"
    assert abs(said["measured"] - summary["ttft_ms"]["p95"]) < 0.1
    assert said["actions"][0]["lever"] == "stop_buffering"
    assert said["actions"][0]["predicted_ms"] < summary["ttft_ms"]["p95"] / 2


def test_slow_middleware_comes_before_the_root_span(miser, tmp_path):
    said, _ = joined(miser, tmp_path, "ttft.p95=300ms", ["--rate=20", "--requests=12"], middleware=0.6)
    assert said["cause"] == "network"
    assert said["slow_request"]["spans"][1]["start_ms"] > 500
    assert said["actions"][0]["lever"] == "move_closer"


@pytest.mark.parametrize(
    ("fault", "why"), [({"propagates": False}, "traceparent"), ({"ends_early": True}, "generator")]
)
def test_traces_that_cannot_explain_the_wait_are_not_used_and_the_diagnosis_says_why(miser, tmp_path, fault, why):
    said, _ = joined(miser, tmp_path, "total.p95=30ms", ["--rate=40", "--requests=20"], **fault)
    assert why in said["doubts"][0]
    assert "stages" not in said


def test_measure_receives_the_spans_shows_the_stages_and_saves_them_beside_the_run(miser, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exporter = BatchSpanProcessor(OTLPSpanExporter(f"http://127.0.0.1:{port}/v1/traces"))
    run, load = tmp_path / "run.json", ["--rate=20", "--requests=20", "--slo=ttft.p95=300ms"]
    with application(exporter, search=0.6) as url:
        command = [miser, "measure", url, *ROUTE, *load, "--watch", f"--watch-port={port}", "-o", run]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            assert any("for the last spans" in line for line in process.stderr)
            assert exporter.force_flush()
            process.send_signal(signal.SIGINT)  # It ends the wait, and loses nothing.
            printed, logged = process.communicate()
    assert process.returncode == 3, logged
    assert "search" in printed.partition("Stages on the critical path")[2]
    said = json.loads(call(miser, "isolate", run, tmp_path / "run.traces.jsonl", "--json").stdout)
    assert (said["cause"], said["stage"], said["requests"]) == ("application", "search", 20)
