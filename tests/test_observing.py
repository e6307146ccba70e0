"""Traces, the live diagnosis, and the page in a real browser."""

import base64
import json
import os
import re
import shutil
import socket
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.sync_api import expect, sync_playwright
from running_server import CHAT, MODEL, PATIENCE, STORY, chat_body, eventually, serving

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
KEY = {"Authorization": "Bearer s3cret"}
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture
def collector():
    """Its address, and by content type the spans that OpenTelemetry's own schema read from what it was sent."""
    spans = defaultdict(list)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, content_type = self.rfile.read(int(self.headers["Content-Length"])), self.headers["Content-Type"]
            if content_type == "application/x-protobuf":
                request = ExportTraceServiceRequest.FromString(body)
            else:
                # OTLP's JSON differs from protobuf's in spelling ids as hexadecimal.
                text = re.sub(rb'(?<=Id":")[0-9a-f]+', lambda id: base64.b64encode(bytes.fromhex(id[0].decode())), body)
                request = json_format.Parse(text, ExportTraceServiceRequest())
            (resource,) = request.resource_spans
            names = resource.resource.attributes[0].value.string_value, resource.scope_spans[0].scope.name
            if (self.path, self.headers["x-team"], *names) == ("/v1/traces", "a=b", "miser", "miser"):
                spans[content_type].extend(resource.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", spans
        http.shutdown()


@pytest.mark.parametrize(
    ("protocol", "content_type"), [("grpc", "application/json"), ("http/protobuf", "application/x-protobuf")]
)
def test_spans_join_the_callers_trace_and_tell_the_timings(miser, smollm, collector, tmp_path, protocol, content_type):
    url, received = collector
    spans = received[content_type]
    command = [miser, "serve", f"{MODEL}={smollm}", "--otlp-endpoint", url, "--otlp-header", "x-team=a=b"]
    with serving(command, tmp_path, {**os.environ, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}) as server:
        assert ("PROTOCOL is ignored" in server.log.read_text()) == (protocol == "grpc")
        caller = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=1"}
        timings = server.send(CHAT, chat_body(), caller).json["timings"]
        server.send(CHAT, chat_body(), {"traceparent": f"00-{TRACE}-{PARENT}-00"})
        server.send(CHAT, chat_body(max_tokens=5000, ignore_eos=True, timeout_ms=50), {"traceparent": "00-nonsense"})
    whole, *parts, failed = spans
    assert (whole.name, whole.trace_id.hex(), whole.parent_span_id.hex()) == (f"chat {MODEL}", TRACE, PARENT)
    attributes = {each.key: each.value for each in whole.attributes}
    assert (
        attributes["gen_ai.usage.output_tokens"].int_value == 8
        and attributes["gen_ai.operation.name"].string_value == "chat"
    )
    assert (whole.kind, whole.trace_state) == (whole.SPAN_KIND_SERVER, "a=1")
    assert attributes["gen_ai.request.stream"].WhichOneof("value") == "bool_value"
    first_chunk = attributes["gen_ai.response.time_to_first_chunk"].double_value
    assert 1000 * first_chunk == pytest.approx(timings["ttft_ms"], abs=0.002)
    assert attributes["gen_ai.response.finish_reasons"].array_value.values[0].string_value == "length"
    assert {part.parent_span_id for part in parts} == {whole.span_id} and "lighthouse" not in str(spans)
    keys = {"tokenize": "tokenize_ms", "queue": "queue_ms", "prefill": "prompt_ms", "decode": "predicted_ms"}
    lengths = {part.name: (part.end_time_unix_nano - part.start_time_unix_nano) / 1e6 for part in parts}
    assert lengths == pytest.approx({name: timings[key] for name, key in keys.items()}, abs=0.002)
    assert (failed.status.code, failed.parent_span_id, len(failed.trace_id)) == (
        failed.status.STATUS_CODE_ERROR,
        b"",
        16,
    )


def test_requests_do_not_wait_for_a_collector_that_never_answers(miser, smollm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        command = [miser, "serve", f"{MODEL}={smollm}", "--otlp-endpoint", f"http://127.0.0.1:{deaf.getsockname()[1]}"]
        with serving(command, tmp_path) as server:
            server.chat(max_tokens=1)
            with deaf.accept()[0]:
                assert server.chat(max_tokens=1).usage.completion_tokens == 1
                assert "traces" not in server.log.read_text()
            server.await_log("(traces cannot be sent)")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--slo=errors=50%,itl.p50=1ms"], "decode"), (["--slo=ttft.p50=10m"], "none")],
)
def test_the_diagnosis_is_of_real_traffic(miser, smollm, tmp_path, flags, cause):
    with serving([miser, "serve", f"{MODEL}={smollm}", "--no-speculate", *flags], tmp_path) as server:
        assert server.send("/miser/diagnosis").json["requests"] == 0
        replies = [server.send(CHAT, chat_body(f"{i}. {STORY}")).json for i in range(9)]
        server.send(CHAT, chat_body(temperature=9))
        report = eventually(lambda: (each := server.send(f"/miser/diagnosis/{MODEL}").json)["requests"] == 9 and each)
        assert (report["cause"], report["model"], report["summary"]["errors"]) == (cause, MODEL, 0)
        assert report["summary"]["prefill_ms"]["p50"] == pytest.approx(
            sorted(reply["timings"]["prompt_ms"] for reply in replies)[4], abs=0.01
        )
        assert "lighthouse" not in json.dumps(report) and server.send("/miser/diagnosis/other").status == 404


@pytest.fixture(scope="module")
def server(miser, smollm, tmp_path_factory):
    with serving(
        [miser, "serve", f"{MODEL}={smollm}", "--api-key=s3cret"],
        tmp_path_factory.mktemp("server"),
    ) as running:
        yield running


def test_with_keys_only_health_and_the_pages_files_are_open(server):
    for path in ("/", "/page/page.js", "/page/page.css", "/health", "/health/live"):
        assert server.send(path).status == 200, path
    for path in ("/miser/diagnosis", f"/miser/diagnosis/{MODEL}", "/metrics", "/v1/models"):
        assert (server.send(path).status, server.send(path, headers=KEY).status) == (401, 200), path
    for route in ("responses", "messages", "messages/count_tokens", "embeddings", "rerank", "classify"):
        assert server.send(f"/v1/{route}", {}).status == 401, route


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def page(server, request):
    """Signed in. Every test also checks that the page throws nothing, fits its width and stays on its server."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": request.param, "height": 800}
        )
        errors, urls = [], []
        page.on("pageerror", errors.append)
        page.on("request", lambda each: urls.append(each.url))
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.get_by_label("API key").fill("s3cret")
        page.get_by_label("API key").press("Enter")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param
        assert not errors and all(url.startswith(f"http://127.0.0.1:{server.port}/") for url in urls)


def say(page, text, **fields):
    page.unroute("**/chat/completions")
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_reply_stays_text_and_gets_a_waterfall_and_the_dashboard_follows(page):
    markup = "<img src=x onerror=alert(1)><b>" + "w" * 80
    say(page, markup, choice=[markup])
    expect(page.locator(".waterfall")).to_contain_text(re.compile("tokenize.*queue.*prefill.*decode.*First token in"))
    expect(page.locator(".assistant")).to_have_text(markup)
    assert page.locator("#log img, #log b").count() == 0
    expect(page.locator("#headline")).to_contain_text(re.compile("target", re.I))
    expect(page.locator("#limits")).to_contain_text(re.compile(r"ttfa\.p95.*of 1\.00 s"))


def test_stop_ends_the_work_and_retry_replaces_the_reply(page, server):
    say(page, STORY, ignore_eos=True)
    expect(page.locator(".assistant")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#log")).to_contain_text("Stopped.")
    server.await_load(running=0)
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"choice": ["Again"]}),
    )
    with page.expect_request("**/chat/completions") as retried:
        page.get_by_role("button", name="Retry").click()
    expect(page.locator(".assistant")).to_have_text("Again")
    assert retried.value.post_data_json["messages"] == [{"role": "user", "content": STORY}]
    say(page, "More", max_tokens=-3)
    expect(page.locator(".error")).to_contain_text("max_tokens")


def test_a_keep_alive_is_no_part_of_the_reply(page):
    def with_keep_alive(route):
        reply = route.fetch(post_data=route.request.post_data_json | {"choice": ["Still here"]})
        route.fulfill(response=reply, body=": keep-alive\n\n" + reply.text())

    page.route("**/chat/completions", with_keep_alive)
    page.get_by_label("Message").fill("Hi")
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".assistant")).to_have_text("Still here")


def test_what_is_typed_is_prefilled_before_it_is_sent(page):
    with page.expect_response(lambda each: "/chat/" in each.url and "sea?" in each.request.post_data) as ahead:
        page.get_by_label("Message").press_sequentially(f"In {time.time_ns()} words, why the sea?")
    assert ahead.value.request.post_data_json["max_tokens"] == ahead.value.json()["usage"]["completion_tokens"] == 0
    page.route(
        "**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | {"max_tokens": 2})
    )
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".waterfall")).to_contain_text("Read 1 tokens")
