"""`miser tune URL`, in front of upstreams whose delays are far from the targets."""

import itertools
import json
import time
from pathlib import Path

import pytest
import yaml
from gateways import DONE, ask, piece, said
from quiz import run, saying, task_file
from running_server import MODEL
from scripted_endpoint import NOT_FOUND, STREAM, Answer, event, scripted_endpoint

LOAD = ["--workload=tasks.jsonl", "--requests=10", "--confirm-requests=10"]


@pytest.fixture
def tune(miser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words, status=0, **variables):
        done = run(miser, "tune", *words, *LOAD, "--json", **variables)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout or "null") or done.stderr

    return call


def write_questions(**more):
    lines = []
    for i in range(20):
        documents = [f"Crate {j} holds item{j}." for j in range(i, i + 8)]
        content = "".join(f"<document>{each}</document>\n" for each in documents) + f"What is in crate {i + 3}?"
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
        lines.append({"body": body} | {key: value.format(i + 3) for key, value in more.items()})
    Path("tasks.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def reader(visit):
    text = visit.body["messages"][-1]["content"]
    item = f"item{text.split()[-1].rstrip('?')}"
    time.sleep(0.04 * text.count("<document>"))
    timings = {"queue_ms": 0, "prompt_ms": 40 * text.count("<document>"), "predicted_ms": 0}
    return Answer(
        [piece(item if item in text else "?", "stop"), f"data: {json.dumps({'timings': timings})}\n\n", DONE],
        headers=STREAM.headers,
    )


@pytest.mark.parametrize("answers", [{"answer": "item{}"}, {}])
def test_it_trims_writes_a_config_for_edge_and_advises(rig, tune, answers):
    upstream = rig.upstream(reader, owner="vllm")
    write_questions(**answers)
    flags = ["--slo=ttft.p60=300ms", "--max-quality-loss=2%", "--api-key-variable=THEIR_KEY"]
    result = tune(upstream.url, *flags, THEIR_KEY="sk-secret")
    assert list(result["changes"]) == ["keep_documents"] and result["upstream_advice"]
    quality = result["confirmations"][-1]["quality"]
    assert (quality["kind"], quality["after"]) == ("accuracy" if answers else "wording", 1)
    assert {visit.headers["Authorization"] for visit in upstream.posts} == {"Bearer sk-secret"}
    assert not any("sk-secret" in path.read_text() for path in Path().rglob("*") if path.is_file())
    assert yaml.safe_load(Path("miser.yaml").read_text())["upstream"] == [f"{MODEL}={upstream.url} key-env=THEIR_KEY"]
    edge = rig.edge("--config=miser.yaml", env={"THEIR_KEY": "k"})
    reply = ask(edge, "What is in crate 5?", documents=[f"Crate {j} holds item{j}." for j in range(8)])
    assert said(reply) == "item5" and reply.json["context"]["documents_dropped"] >= 4
    assert tune("--config=miser.yaml", "-o", "again.yaml", "--slo=ttft.p60=10s", THEIR_KEY="k")["changes"] == {}


def spoken(api, text):
    """The least that makes a reply in each API."""
    if api == "ollama":
        return Answer([json.dumps({"message": {"content": text}, "done": True, "done_reason": "stop"}) + "\n"])
    events = {
        "messages": [
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
            {"type": "message_stop"},
        ],
        "responses": [
            {"type": "response.output_text.delta", "output_index": 0, "delta": text},
            {"type": "response.completed", "response": {"status": "completed"}},
        ],
    }
    return Answer([f"event: {each['type']}\n{event(each)}" for each in events[api]], headers=STREAM.headers)


@pytest.mark.parametrize(
    ("api", "route", "by_flag"),
    [
        ("messages", "/v1/messages", True),
        ("responses", "/v1/responses", False),
        ("ollama", "/api/chat", True),
        ("ollama", "/api/chat", False),
    ],
)
def test_an_upstream_may_speak_only_its_own_api(rig, tune, api, route, by_flag):
    pages = {"/api/version": {"version": "0.24.0"}, "/api/tags": {"models": [{"name": MODEL}]}}

    def script(visit):
        if api == "ollama" and visit.path in pages:
            return Answer([json.dumps(pages[visit.path])])
        if visit.path != route:
            return NOT_FOUND
        time.sleep(0.02 * json.dumps(visit.body).count("<document>"))
        return spoken(api, "word")

    url, visits = rig.stack.enter_context(scripted_endpoint(script))
    write_questions(answer="word")
    words = [url, f"--api={api}"] if by_flag else [url + route]
    words += [] if api == "ollama" else [f"--model={MODEL}"]
    result = tune(*words, "--slo=ttft.p60=150ms", "--max-quality-loss=2%", "--concurrency=10")
    assert list(result["changes"]) == ["keep_documents"]
    assert said(ask(rig.edge("--config=miser.yaml"))) == "word"
    assert {visit.path for visit in visits if visit.method == "POST"} == {route}


def test_it_hedges_against_stalls(rig, tune):
    count = itertools.count()
    upstream = rig.upstream(lambda _: (time.sleep(2 if next(count) % 8 == 4 else 0.02), saying("word"))[1])
    write_questions()
    # Ten requests are too few for a verdict on p95, but enough to find the lever.
    assert "hedge_after" in tune(upstream.url, "--slo=ttft.p95=800ms", status=1)["changes"]


def test_the_response_cache_is_tried_only_for_requests_that_it_stores(rig, tune):
    url = rig.upstream(reader).url
    for temperature, status, changes in [(1, 3, []), (0, 0, ["response_cache"])]:
        body = {"messages": [{"role": "user", "content": "<document>A</document>" * 4}], "temperature": temperature}
        Path("tasks.jsonl").write_text((json.dumps({"body": body}) + "\n") * 20)
        result = tune(url, "--slo=ttft.p60=150ms", status=status)
        assert list(result["changes"]) == changes and bool(result["passed_over"]) != bool(changes)


def test_it_routes_to_a_small_model_only_within_the_budget(rig, tune):
    def answer(visit):
        is_small, is_hard = visit.body["model"] == "tiny", visit.body["messages"][-1]["content"].endswith("7")
        time.sleep(0 if is_small else 0.5)
        right = not (is_small and is_hard)
        return Answer(
            [piece("right" if right else "wrong", "stop", 0.9 if right else 0.6), DONE], headers=STREAM.headers
        )

    upstream = rig.upstream(answer)
    task_file(Path("tasks.jsonl"), [{"answer": "right"}] * 20)
    result = tune(
        upstream.url, "--small-model=tiny", "--slo=ttft.p50=250ms", "--max-quality-loss=2%", "--concurrency=2"
    )
    assert result["changes"]["route"] == [f"{MODEL}=small>{MODEL} confidence=0.8"]
    # One slow request in ten is no clear miss of p99.
    missed = tune(
        upstream.url, "--small-model=tiny", "--slo=ttft.p99=250ms", "--max-quality-loss=2%", "--concurrency=2", status=1
    )
    assert "over_budget" in [each["result"] for each in missed["passes"]] and missed["capacity"] is None


def test_what_does_not_apply_is_refused(rig, tune):
    url = rig.upstream().url
    write_questions()
    for words, message in [
        (["--quant=q4_0"], "does not apply"),
        (["--predict=2"], "simulator"),
        (["some/model"], "not both"),
    ]:
        assert message in tune(url, *words, "--slo=chat", status=2)
