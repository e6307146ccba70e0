"""Just past a limit of docs/limits.md comes a refusal that names it, from a process whose memory is capped."""

import json
import shutil
import struct
import subprocess

import pytest
from generated_models import edit_json
from report_runs import run_of, traffic
from running_server import CHAT, COMPLETIONS, MODEL, chat_body, serving
from small_language_models import language_model

# Of all writable mappings, touched or not. A model's arenas and the threads' stacks take most of a server's.
SERVER_CAP = ["prlimit", f"--data={1536 << 20}"]
COMMAND_CAP = ["prlimit", f"--data={200 << 20}"]
USER = {"role": "user", "content": ""}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(miser, model, tmp_path_factory):
    with serving(
        [*SERVER_CAP, miser, "serve", f"{MODEL}={model}", "--threads=1"], tmp_path_factory.mktemp("log")
    ) as own:
        yield own


def under_schema(schema):
    return chat_body(
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
    )


def matching(pattern):
    return under_schema({"type": "string", "pattern": pattern})


REQUESTS = {
    "body": (lambda: b" " * ((32 << 20) + 1), "32"),
    "depth": (lambda: b'{"a":' * 129 + b"1" + b"}" * 129, "128"),
    "messages": (lambda: chat_body([USER] * 100_001), "100000"),
    "parts": (lambda: chat_body([USER | {"content": [{"type": "text", "text": ""}] * 100_001}]), "100000"),
    "tools": (
        lambda: chat_body(tools=[{"type": "function", "function": {"name": f"f{i}"}} for i in range(4097)]),
        "4096",
    ),
    "calls": (lambda: chat_body([{"role": "assistant", "tool_calls": [CALL] * 4097}, USER]), "4096"),
    "documents": (lambda: chat_body(documents=["a"] * 10_001), "10000"),
    "stop strings": (lambda: chat_body(stop=["a"] * 17), "16"),
    "a stop string": (lambda: chat_body(stop="a" * 4097), "4096"),
    "biases": (lambda: chat_body(logit_bias=dict.fromkeys(map(str, range(65_537)), 1)), "65536"),
    "metadata": (lambda: chat_body(metadata=dict.fromkeys(map(str, range(1025)), "")), "1024"),
    "salt": (lambda: chat_body(cache_salt="a" * 1025), "1024"),
    "choices": (lambda: chat_body(n=129), "128"),
    "deadline": (lambda: chat_body(deadline_ms=86_400_001), "86400000"),
    "prompts": (lambda: {"prompt": ["a"] * 9, "n": 128}, "1024"),
    "copies": (lambda: {"prompt": ["a"] * 9, "unknown": "a" * (1 << 20)}, "8"),
    "context": (lambda: chat_body("a" * 512), "tokens which leaves no room"),
    "a chat's bytes": (lambda: chat_body("a" * (20 << 20)), "far more than the context of 512"),
    "a prompt's bytes": (lambda: {"prompt": "a" * (20 << 20)}, "far more than the context of 512"),
    "listed choices": (lambda: chat_body(choice=list(map(str, range(10_001)))), "10000"),
    "a pattern": (lambda: matching("a" * 65_537), "pattern"),
    "a pattern's groups": (lambda: matching("(" * 65 + ")" * 65), "pattern"),
    "a pattern's states": (lambda: matching("^((a{100}){100}){100}$"), "pattern"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_past_a_limit_is_refused_and_the_server_goes_on(server, name):
    make, cause = REQUESTS[name]
    body = make()
    reply = server.send(COMPLETIONS if isinstance(body, dict) and "prompt" in body else CHAT, body)
    assert reply.status in (400, 413) and cause in reply.json["error"]["message"].replace(",", ""), reply.text[:300]
    assert server.send(CHAT, chat_body("Hi", max_tokens=1)).status == 200


def sparse(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def gguf_of(folder, keys):
    return ["bench", sparse(folder / "m.gguf", 1 << 30, b"GGUF" + struct.pack("<IQQ", 3, 0, keys))]


def configured(folder, **settings):
    edit_json(folder / "config.json", **settings)
    return ["bench", folder]


def templated(folder, source):
    return ["chat", folder, "-p", "Hi", "--threads=1", "--chat-template", written(folder / "t.jinja", source)]


def tasks(folder, path):
    return ["eval", folder, "--tasks", path]


FILES = {
    "a config": (lambda at: ["serve", "--config", sparse(at / "c.yaml", 1 << 32)], "1 MiB"),
    "tokenizer.json": (lambda at: ["tokenize", sparse(at / "tokenizer.json", 1 << 32).parent], "256 MiB"),
    "config.json": (lambda at: ["bench", sparse(at / "config.json", 1 << 32).parent], "256 MiB"),
    "a safetensors header": (
        lambda at: ["bench", sparse(at / "model.safetensors", 1 << 32, struct.pack("<Q", 100_000_001)).parent],
        "100000001",
    ),
    "GGUF keys": (lambda at: gguf_of(at, 65_537), "65537"),
    "layers": (lambda at: configured(at, num_hidden_layers=1025), "1024"),
    "heads": (lambda at: configured(at, num_attention_heads=1025), "1024"),
    "width": (lambda at: configured(at, hidden_size=65_537), "65536"),
    "inner width": (lambda at: configured(at, intermediate_size=1_048_577), "1048576"),
    "vocabulary": (lambda at: configured(at, vocab_size=4_194_305), "4194304"),
    "a run file": (lambda at: ["isolate", sparse(at / "run.json", 4001 << 20, b"{")], "4000 MiB"),
    "runs": (
        lambda at: ["report", *[written(at / "r.json", json.dumps(run_of(traffic(5, 4))))] * 101, "-o", at / "r.html"],
        "usage",
    ),
    "a workload": (lambda at: tasks(at, sparse(at / "w.jsonl", (2 << 30) + 1, b"{")), "2 GiB"),
    "a workload's depth": (lambda at: tasks(at, written(at / "w.jsonl", '{"a":' * 129 + "1" + "}" * 129)), "128"),
    "a table's columns": (lambda at: tasks(at, written(at / "w.csv", "prompt" + ",a" * 4096 + "\nHi\n")), "4096"),
}
TEMPLATES = {
    "size": ("a" * ((1 << 20) + 1), "1048576"),
    "nesting": ("{{" + "(" * 101 + "1" + ")" * 101 + "}}", "100"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "2000 levels"),
    "range": ("{{ range(100001) | length }}", "100000"),
    "a string": ("{{ 'a' * 70000000 }}", "67108864"),
}


def assert_refused(command, cause):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    said = done.stderr.splitlines()[-1]
    assert done.returncode in (1, 2) and cause in said.replace(",", "") and "out of memory" not in said, said[:300]


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused_without_being_read(miser, model, tmp_path, name):
    make, cause = FILES[name]
    assert_refused([*COMMAND_CAP, miser, *make(shutil.copytree(model, tmp_path / "m"))], cause)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_past_a_limit_is_refused(miser, model, tmp_path, name):
    source, cause = TEMPLATES[name]
    assert_refused([*SERVER_CAP, miser, *templated(shutil.copytree(model, tmp_path / "m"), source)], cause)
