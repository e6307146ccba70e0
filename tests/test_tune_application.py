"""`miser tune --application`: a small retrieval application on the openai client, in front of a sleeping model."""

import json
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

import openai
import pytest
import yaml
from gateways import DONE, JSON, piece
from quiz import run
from running_server import MODEL
from scripted_endpoint import STREAM, Answer, event, on_post, scripted_endpoint
from small_language_models import language_model

TEMPLATE = '--body-template={"q": {{prompt}}, "session": {{salt}}}'
LOAD = ["--workload=tasks.jsonl", "--requests=8", "--confirm-requests=8"]


@dataclass
class Library:
    """It adds eight passages and a system prompt to each question, and never retries a call."""

    port: int
    url: str = ""
    visits: list = field(default_factory=list)
    model: str = MODEL
    own_time: float = 0
    traced: bool = False
    embeds: bool = False
    options: dict = field(default_factory=dict)  # of its model calls
    cache: dict | None = None  # of replies, by question

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="sk-its-own", max_retries=0)

    def answer(self, visit):
        question = visit.body["q"]
        if question in (self.cache or {}):
            return Answer([self.cache[question]])
        time.sleep(self.own_time)
        crate = int(question.split()[-1])
        documents = "".join(f"<document>Crate {j} holds item{j}.</document>\n" for j in range(crate - 3, crate + 5))
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": documents + question}]
        headers = {"traceparent": visit.headers["traceparent"]} if self.traced else {}
        try:
            if self.embeds:
                self.client.embeddings.create(model="embedder", input=question)
            reply = self.client.chat.completions.create(
                model=self.model, messages=messages, extra_headers=headers, **self.options
            )
        except openai.APIError as error:
            return Answer([json.dumps({"error": {"message": type(error).__name__}})], 500, JSON)
        if self.cache is not None:
            self.cache[question] = reply.choices[0].message.content
        return Answer([reply.choices[0].message.content])


def reader(visit):
    if visit.path.endswith("/embeddings"):
        time.sleep(0.3)
        return Answer([json.dumps({"data": [{"embedding": [1.0], "index": 0}]})], headers=JSON)
    text = visit.body["messages"][-1]["content"]
    item, ms = f"item{text.split()[-1]}", 25 * text.count("<document>")
    time.sleep(ms / 1000)
    timings = event({"timings": {"queue_ms": 0, "prompt_ms": ms, "predicted_ms": 0}})
    return Answer([piece(item if item in text else "?", "stop"), timings, DONE], headers=STREAM.headers)


def write_questions(**more):
    entries = [
        {"prompt": f"What is in crate {i}"} | {key: value.format(i) for key, value in more.items()}
        for i in range(3, 19)
    ]
    Path("tasks.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_questions(answer="item{}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        made = Library(free.getsockname()[1])
    with made.client, scripted_endpoint(on_post(made.answer)) as (url, made.visits):
        made.url = f"{url}/ask"
        yield made


@pytest.fixture
def tune(miser, library):
    def call(*words, status=0, **variables):
        flags = [f"--application={library.url}", f"--port={library.port}", TEMPLATE, *LOAD, "--json"]
        done = run(miser, "tune", *words, *flags, **variables)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout or "null") or done.stderr

    return call


def requests_of(result, name):
    return json.loads(Path(result["folder"], result[name]["run"]).read_text())["requests"]


def test_it_trims_the_passages_that_the_application_adds(rig, library, tune):
    upstream = rig.upstream(reader)
    library.own_time = 0.03
    flags = ["--slo=ttft.p60=200ms", "--max-quality-loss=2%", "--concurrency=4", "-H", "X-Desk: 7"]
    keys = ["--api-key-variable=THEIRS", "--application-key-variable=OURS"]
    result = tune(upstream.url, *flags, *keys, THEIRS="sk-upstream", OURS="sk-application")
    assert list(result["changes"]) == ["keep_documents"] and result["passes"][0]["cause"] == "prefill"
    quality = result["confirmations"][-1]["quality"]
    assert (quality["kind"], quality["before"], quality["after"]) == ("accuracy", 1, 1)
    assert 30 <= result["application"]["own_ms"] < 150
    # No request failed between two runs, and each got the times of one call, although none was traced.
    assert all(200 <= each["server"]["prefill_ms"] < 400 for each in requests_of(result, "untuned"))
    assert result["tuned"]["error_rate"] == 0

    posts = [visit for visit in library.visits if visit.method == "POST"]
    assert {(each.headers["Authorization"], each.headers["X-Desk"]) for each in posts} == {
        ("Bearer sk-application", "7")
    }
    assert {visit.headers["Authorization"] for visit in upstream.posts} == {"Bearer sk-upstream"}
    assert not any("sk-" in path.read_text().replace("task-", "") for path in Path().rglob("*.json"))
    # Timed runs begin their prompts differently, and the replies that are compared are greedy and unsalted.
    timed = [each.body["messages"][0]["content"] for each in upstream.posts if "temperature" not in each.body]
    assert len(set(timed)) == len(result["runs"]) + 1 and all(each.endswith("] Be brief.") for each in timed)
    compared = [each.body for each in upstream.posts if "temperature" in each.body]
    assert {(body["temperature"], body["messages"][0]["content"]) for body in compared} == {(0, "Be brief.")}

    assert yaml.safe_load(Path("miser.yaml").read_text())["port"] == library.port
    edge = rig.edge("--config=miser.yaml", env={"THEIRS": "k"})
    library.client = library.client.with_options(base_url=f"{edge.url}/v1")
    assert library.answer(posts[0]).pieces[0].startswith("item")
    assert upstream.posts[-1].body["messages"][-1]["content"].count("<document>") <= 4


def test_it_goes_on_from_the_finished_runs_and_compares_words(rig, library, tune):
    upstream = rig.upstream(reader, owner="miser")
    library.traced = True
    write_questions()
    flags = [upstream.url, "--slo=ttft.p60=180ms", "--max-quality-loss=2%", "--concurrency=4"]
    assert tune(*flags, "--time-budget=1ms", status=3)["stopped"] == "time_budget"
    first = {visit.body["cache_salt"] for visit in upstream.posts}
    upstream.visits.clear()
    result = tune(*flags)
    assert list(result["changes"]) == ["keep_documents"] and result["runs"][0] == "01-untuned.json"
    assert result["confirmations"][-1]["quality"]["kind"] == "wording"
    later = {visit.body["cache_salt"] for visit in upstream.posts if "cache_salt" in visit.body}
    assert len(later) == len(result["runs"]) and not first & later  # the check, and each run but the first


def test_the_applications_own_time_is_left_to_its_traces(rig, library, tune):
    library.embeds = True
    url = rig.upstream(reader, pages={"/v1/models": {"data": [{"id": MODEL}, {"id": "embedder"}]}}).url
    result = tune(
        url, f"--model={MODEL}", "--slo=ttft.p60=100ms", "--max-quality-loss=50%", "--concurrency=8", status=3
    )
    assert (result["stopped"], result["passes"]) == ("application", [])
    assert result["application"]["own_ms"] >= 300 and yaml.safe_load(Path("miser.yaml").read_text())["upstream"] == [
        url
    ]
    assert "miser watch" in Path(result["report"]).read_text()


def test_the_response_cache_is_tried_only_for_calls_that_it_stores(rig, library, tune):
    Path("tasks.jsonl").write_text('{"prompt": "What is in crate 3"}\n' * 16)
    flags = [rig.upstream(reader).url, "--slo=ttft.p60=190ms"]
    sampled = tune(*flags, "--concurrency=4", status=3)
    assert "response_cache" not in [each["lever"] for each in sampled["passes"]]
    assert [each["lever"] for each in sampled["passed_over"]] == ["response_cache"]
    assert "response_cache was passed over" in Path(sampled["report"]).read_text()

    library.options = {"temperature": 0}
    greedy = tune(*flags)
    assert (list(greedy["changes"]), greedy["passed_over"]) == (["response_cache"], [])
    assert (greedy["confirmations"][0]["unseen"], greedy["confirmations"][0]["repeated"]) == (False, 8)
    assert "had not seen" not in Path(greedy["report"]).read_text()


def test_an_application_that_holds_the_stream_is_told_to_pass_it_on(rig, tune):
    def pieces():
        yield piece("one")
        time.sleep(0.5)
        yield from (piece(" two", "stop"), DONE)

    url = rig.upstream(lambda _: Answer(pieces(), headers=STREAM.headers)).url
    result = tune(url, "--slo=ttft.p60=300ms", "--max-quality-loss=50%", "--concurrency=8", status=3)
    assert (result["stopped"], result["upstream_advice"], result["next_lossy_change"]) == ("held_stream", [], None)
    assert not any(each["lossy"] for each in result["passes"]) and result["application"]["held_ms"] > 300
    assert "pass each piece on" in Path(result["report"]).read_text()


def test_a_local_model_may_be_behind_the_application(library, tune, tmp_path):
    (tmp_path / "tiny").mkdir()
    model = language_model(tmp_path / "tiny", max_position_embeddings=4096)
    result = tune(f"{MODEL}={model}", "--output-cap=4", "--slo=ttft.p60=10m")
    assert result["met"] and all(each["tokens"]["prompt"] > 50 for each in requests_of(result, "untuned"))
    assert yaml.safe_load(Path("miser.yaml").read_text())["port"] == library.port


def test_an_application_that_is_not_set_up_is_told_how(rig, library, tune, miser):
    upstream = rig.upstream()
    library.model = "big-one"
    assert "NAME=URL" in tune(upstream.url, "--slo=ttft.p60=10s", status=1)
    assert tune(f"big-one={upstream.url}", "--slo=ttft.p60=10s")["met"]
    assert upstream.posts[-1].body["model"] == MODEL
    Path("miser.yaml").unlink()

    library.model = MODEL
    flags = [upstream.url, "--slo=ttft.p60=1ms", "--max-quality-loss=2%"]
    library.cache = {}
    assert "If it caches replies" in tune(
        rig.upstream(reader).url, "--slo=ttft.p60=100ms", "--max-quality-loss=2%", "--concurrency=8", status=1
    )
    assert f"http://127.0.0.1:{library.port}/v1" in tune(*flags, status=1)

    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind(("127.0.0.1", library.port))
        taken.listen()
        assert "--port" in tune(*flags, status=1)
    assert "simulator" in tune(upstream.url, "--slo=chat", "--predict=2", status=2)
    assert "needs --application" in run(miser, "tune", *flags, "--port=8081").stderr
    assert not Path("miser.yaml").exists()
