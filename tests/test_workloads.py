"""Workloads: their lengths by a real tokenizer, what reaches an endpoint, public files, and recorded traffic."""

import csv
import json
import resource
import stat
import subprocess
from datetime import datetime
from os.path import commonprefix

import jinja2
import pytest
from paced_server import paced_server
from running_server import CHAT, COMPLETIONS, MODEL, PATIENCE, chat_body, eventually, serving
from scripted_endpoint import ENDING, WORD, Answer, event, on_post, scripted_endpoint
from tokenizers import Tokenizer

BUILT_IN = ["chat", "rag", "summarize", "agent", "voice", "mixed"]
PUBLIC_FILES = [
    "traces/azure-conversation.csv",
    "traces/mooncake-conversation.jsonl",
    "prompts/gsm8k.jsonl",
    "prompts/spec-bench.jsonl",
    "prompts/xquad.en.json",
    "prompts/xquad.hi.json",
]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer.from_file(str(smollm / "tokenizer.json"))


@pytest.fixture(scope="module")
def count(smollm, tokenizer):
    """A request's prompt tokens. The model's template has no place for tools or calls, so they go in as JSON."""
    template = jinja2.Template(json.loads((smollm / "tokenizer_config.json").read_text())["chat_template"])

    def prompt_tokens(request):
        messages = [
            {**each, "content": each["content"] or json.dumps(each["tool_calls"])} for each in request["messages"]
        ]
        tools = json.dumps(request["tools"]) if "tools" in request else ""
        return len(tokenizer.encode(tools + template.render(messages=messages, add_generation_prompt=True)))

    return prompt_tokens


@pytest.fixture(scope="module")
def workload(build_dir):
    """Gives a workload's facts and its turns."""

    def load(source, conversations, *settings):
        command = [build_dir / "print_workload", source, str(conversations), *settings]
        head, *turns = map(json.loads, subprocess.check_output(command, timeout=PATIENCE).splitlines())
        return head, turns

    return load


@pytest.fixture
def calibrated(workload, count):
    def load(source, conversations, *settings):
        samples = workload(source, 1, *settings)[0]["calibration"]
        return workload(source, conversations, *settings, "counts=" + ",".join(str(count(s)) for s in samples))[1]

    return load


@pytest.fixture
def measure(miser, tmp_path):
    """Gives the run, and what was said on standard error."""

    def run(url, *flags):
        command = [miser, "measure", url, "--json", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=tmp_path, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def text_of(request):
    return "".join(message["content"] for message in request["messages"])


def bodies_at(server, expected):
    eventually(lambda: len(server.requests()) >= expected)
    return [request["body"] for request in server.requests()]


def counting(count):
    """An endpoint whose usage says count(request)."""

    def answer(visit):
        usage = event({"choices": [], "usage": {"prompt_tokens": count(visit.body), "completion_tokens": 1}})
        return Answer([WORD, usage, ENDING], headers={"Content-Type": "text/event-stream"})

    return scripted_endpoint(on_post(answer))


@pytest.mark.parametrize("name", BUILT_IN)
def test_planned_lengths_are_those_of_a_real_tokenizer(calibrated, count, name):
    for turn in calibrated(name, 12, "turns=1-3"):
        assert count(turn["request"]) == pytest.approx(turn["tokens"], rel=0.03)


@pytest.mark.parametrize(("tokens", "shared"), [(40, 0), (40, 16), (256, 128), (3000, 0)])
def test_prompts_have_the_length_asked_for(calibrated, count, tokens, shared):
    for turn in calibrated("chat", 8, f"prompt={tokens}", f"shared={shared}"):
        assert count(turn["request"]) == pytest.approx(tokens, rel=0.03)


def test_generated_text_has_as_many_bytes_to_a_token_as_english(workload, tokenizer, test_data):
    def density(turns):
        text = "".join(text_of(turn["request"]) for turn in turns)
        return len(text.encode()) / len(tokenizer.encode(text))

    english = density(workload(test_data / "prompts/xquad.en.json", 0)[1][::10])
    assert density(workload("summarize", 5)[1]) == pytest.approx(english, rel=0.1)


def test_lengths_follow_an_endpoint_that_counts_otherwise_and_a_repeat_sends_the_same(measure, tmp_path):
    def by_bytes(request):
        return 40 + len(text_of(request)) // 2

    flags = ["--model", "m", "--salt", "off"]
    with counting(by_bytes) as (url, visits):
        measure(url, *flags, "--workload", "rag", "--prompt-tokens", 3000, "--requests", 6, "-o", "first.json")
        first = [visit.body for visit in visits if visit.body][-6:]
    assert [by_bytes(request) for request in first] == pytest.approx([3000] * 6, rel=0.04)

    with counting(lambda request: 3 * by_bytes(request)) as (url, visits):
        measure(url, "--like", tmp_path / "first.json")
        assert [visit.body for visit in visits if visit.body][-6:] == first


def test_runs_share_no_prefix_while_requests_within_one_do(measure, count):
    runs = []
    for _ in range(2):
        with counting(count) as (url, visits):
            measure(url, "--model", "m", "--requests", 5, "--cold-requests", 1)
            texts = [text_of(visit.body) for visit in visits if visit.body]
        cold, load = texts[0], texts[-5:]
        assert len(commonprefix(load)) > 200
        assert len(commonprefix([cold, load[0]])) < 40
        runs.append(load)
    for before, after in zip(*runs, strict=True):
        assert len(commonprefix([before, after])) < 40
        assert before.partition("] ")[2] == after.partition("] ")[2] != ""


def test_a_short_file_starts_again_under_a_new_cache_salt_with_its_prompts_unchanged(measure, build_dir, tmp_path):
    (tmp_path / "two.txt").write_text("one\ntwo\n")
    with paced_server(build_dir, tmp_path / "log", owner="miser") as server:
        measure(server.url, "--workload", "two.txt", "--requests", 6, "--cold-requests", 1, "--max-tokens", 2)
        bodies = bodies_at(server, 7)
    assert [text_of(body) for body in bodies[1:]] == ["one", "two"] * 3
    assert len({(body["cache_salt"], text_of(body)) for body in bodies}) == 7


def test_the_azure_trace_keeps_its_times_and_lengths(calibrated, workload, count, test_data):
    path = test_data / "traces/azure-conversation.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))
    times = [datetime.fromisoformat(row["TIMESTAMP"][:26]) for row in rows]
    turns = workload(path, 0, "scale=0.01")[1]
    assert [turn["at"] for turn in turns] == pytest.approx([(t - times[0]).total_seconds() * 1000 for t in times])
    for turn, row in zip(calibrated(path, 20), rows, strict=False):
        assert count(turn["request"]) == pytest.approx(int(row["ContextTokens"]), rel=0.03)
        assert turn["request"]["max_tokens"] == int(row["GeneratedTokens"])


def test_the_mooncake_trace_repeats_as_much_as_its_ids_say(workload, test_data):
    path = test_data / "traces/mooncake-conversation.jsonl"
    rows, seen, repeated = json_lines(path), set(), 0
    for row in rows:
        repeated += min(row["input_length"], 512 * len(seen.intersection(row["hash_ids"])))
        seen.update(row["hash_ids"])
    turns = workload(path, 0, "scale=0.1")[1]
    assert [turn["at"] for turn in turns] == [row["timestamp"] for row in rows]
    share = sum(turn["repeated"] for turn in turns) / sum(turn["bytes"] for turn in turns)
    assert share == pytest.approx(repeated / sum(row["input_length"] for row in rows), abs=0.01)


def test_public_prompts_arrive_whole_with_their_answers(workload, test_data):
    def loaded(name):
        return workload(test_data / "prompts" / name, 0)[1]

    problems = json_lines(test_data / "prompts/gsm8k.jsonl")
    assert [(text_of(t["request"]), *t["answers"]) for t in loaded("gsm8k.jsonl")] == [
        (problem["question"], problem["answer"]) for problem in problems
    ]
    questions = json_lines(test_data / "prompts/spec-bench.jsonl")
    assert [(t["tag"], t["request"]["messages"][-1]["content"]) for t in loaded("spec-bench.jsonl")] == [
        (question["category"], text) for question in questions for text in question["turns"]
    ]
    for name in ("xquad.en.json", "xquad.hi.json"):
        articles = json.loads((test_data / "prompts" / name).read_bytes())["data"]
        assert [(text_of(t["request"]), t["documents"], t["answers"]) for t in loaded(name)] == [
            (f"{p['context']}\n\n{qa['question']}", len(p["context"].encode()), [a["text"] for a in qa["answers"]])
            for article in articles
            for p in article["paragraphs"]
            for qa in p["qas"]
        ]


@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_public_files_replay(measure, build_dir, test_data, name):
    shortened = ["--length-scale", 0.1, "--time-scale", 0.01] if name.startswith("traces") else []
    with paced_server(build_dir) as server:
        run, said = measure(server.url, "--workload", test_data / name, "--requests", 40, *shortened)
    assert (run["summary"]["requests"], run["summary"]["errors"]) == (40, 0)
    assert ("lengths by 0.1" in said) == bool(shortened)


def test_a_bad_line_stops_the_run_before_it_starts(miser, build_dir, tmp_path):
    path = tmp_path / "bad.jsonl"
    path.write_text('{"prompt": "a"}\n\n{"prompt": 7}\n')
    with paced_server(build_dir) as server:
        command = [miser, "measure", server.url, "--workload", path]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith(f"{path}: line 3: prompt must be a string, not 7\n")


def test_recorded_traffic_replays_with_its_timing_and_lengths(miser, smollm, build_dir, measure, tmp_path):
    path = tmp_path / "traffic.jsonl"
    with serving([miser, "serve", f"{MODEL}={smollm}", "--record", path], tmp_path) as server:
        asked = chat_body("Say yes.", max_tokens=30, stop=["."])
        stopped = server.send(CHAT, asked, {"Authorization": "Bearer sk-private"}).json["usage"]["completion_tokens"]
        assert server.send(CHAT, chat_body(temperature="hot")).status == 400
        server.send(COMPLETIONS, {"prompt": "Once upon a", "max_tokens": 3, "n": 2, "ignore_eos": True})
        with server.chat("Count.", stream=True, max_tokens=4000, ignore_eos=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        server.await_load(running=0)

    lines = json_lines(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "sk-private" not in path.read_text()
    assert [line["outcome"] for line in lines] == ["ok", "ok", "cancelled"]
    assert (lines[0]["body"], lines[0]["output_tokens"], lines[1]["output_tokens"]) == (asked, stopped, 3)
    assert 0 < lines[2]["output_tokens"] < 4000

    with path.open("a") as torn:
        torn.write(path.read_text()[:70])
    with paced_server(build_dir, tmp_path / "log", owner="miser") as server:
        run, said = measure(server.url, "--workload", path, "--cold-requests", 0)
        bodies = bodies_at(server, 3)
    assert "line 4 got cut off" in said
    assert {text_of(body): body["max_tokens"] for body in bodies} == {
        text: line["output_tokens"] for text, line in zip(["Say yes.", "Once upon a", "Count."], lines, strict=True)
    }
    planned = [request["planned_ms"] - run["requests"][0]["planned_ms"] for request in run["requests"]]
    assert planned == pytest.approx([line["offset_ms"] - lines[0]["offset_ms"] for line in lines], abs=0.01)


def test_a_full_disk_is_logged_and_neither_stops_serving_nor_spoils_the_recording(miser, smollm, workload, tmp_path):
    path = tmp_path / "traffic.jsonl"
    padded = chat_body("lost", max_tokens=1, padding="x" * 20_000)
    with serving([miser, "serve", f"{MODEL}={smollm}", "--record", path], tmp_path) as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (10_000, limits[1]))
        server.chat("first", max_tokens=1)
        assert server.send(CHAT, padded).status == 200
        server.await_log(r"(cannot record to .*: File too large; serving goes on)")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        server.chat("last", max_tokens=1)
    assert f"requests missing from {path}: 1" in server.log.read_text()
    assert [text_of(turn["request"]) for turn in workload(path, 0)[1]] == ["first", "last"]


@pytest.mark.parametrize(
    ("name", "arrivals"),
    [("litellm.csv", [0, 10e3, 30e3]), ("date_serial.csv", [0, 1e3, 3e3]), ("epoch_ms.csv", [0, 10e3, 30e3])],
)
def test_exported_traces_are_replayed_at_their_times(measure, test_data, name, arrivals):
    with scripted_endpoint(on_post(lambda _: Answer([WORD, ENDING]))) as (url, _):
        flags = ["--time-scale", 0.001, "--cold-requests", 0, "--calibration", "1,5,3,450,30"]
        run, _ = measure(url, "--workload", test_data / "misread-files" / name, *flags)
    planned = [request["planned_ms"] for request in run["requests"]]
    assert [1000 * (each - planned[0]) for each in planned] == pytest.approx(arrivals, abs=2)


def test_a_named_column_is_scored_and_kept_for_a_repeat(measure, tmp_path):
    (tmp_path / "fragen.csv").write_text("Frage;Antwort\nWer?;word\n")
    with scripted_endpoint(on_post(lambda _: Answer([WORD, ENDING]))) as (url, visits):
        flags = ["--column", "Frage", "--column", "answer=Antwort", "--requests", 1, "--salt", "off"]
        first, _ = measure(url, "--workload", tmp_path / "fragen.csv", *flags, "-o", tmp_path / "first.json")
        again, _ = measure(url, "--like", tmp_path / "first.json")
    assert {visit.body["messages"][0]["content"] for visit in visits if visit.method == "POST"} == {"Wer?"}
    assert first["requests"][-1]["score"] == again["requests"][-1]["score"] == 1
