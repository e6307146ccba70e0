"""A file or a flag just past a limit of docs/limits.md gets a refusal that names it, under a cap on memory."""

import json
import shutil
import struct

import pytest
from capped import COMMAND_CAP, SERVER_CAP, assert_refused
from generated_models import edit_json
from report_runs import run_of, traffic
from scripted_endpoint import STREAM, on_post, scripted_endpoint
from small_language_models import language_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "m")


@pytest.fixture(scope="module")
def url():
    with scripted_endpoint(on_post(lambda _: STREAM)) as (address, _):
        yield address


def sparse(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def gguf_of(folder, keys=0, tensors=0, entries=b""):
    return ["bench", sparse(folder / "m.gguf", 1 << 30, b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + entries)]


def gguf_with(folder, tensors, entries=b""):
    """Has the keys of a model, since those are read first."""
    sizes = {"block_count": 1, "embedding_length": 32, "feed_forward_length": 32, "attention.head_count": 1}
    sizes |= {"context_length": 32, "vocab_size": 32}
    keys = [text("general.architecture") + struct.pack("<I", 8) + text("llama")]
    keys += [text(f"llama.{key}") + struct.pack("<II", 4, size) for key, size in sizes.items()]
    keys += [text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5)]
    return gguf_of(folder, len(keys), tensors, b"".join(keys) + entries)


def text(word):
    return struct.pack("<Q", len(word)) + word.encode()


def encoder(folder, **settings):
    edit_json(folder / "config.json", model_type="bert", hidden_act="gelu", **settings)
    return ["serve", folder, "--port=0"]


def tokenizer(folder, vocabulary=(), merges=(), **parts):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {token: id for id, token in enumerate(vocabulary, 260)}
    model["merges"] += merges
    edit_json(folder / "tokenizer.json", model=model, **parts)
    return ["tokenize", folder]


def entry(folder, **fields):
    return tasks(folder, written(folder / "w.jsonl", json.dumps(fields)))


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
    "GGUF keys": (lambda at: gguf_of(at, keys=65_537), "65537"),
    "GGUF tensors": (lambda at: gguf_with(at, 1_048_577), "1048576"),
    "GGUF arrays": (
        lambda at: gguf_of(at, keys=1, entries=text("a") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9),
        "8 deep",
    ),
    "GGUF dimensions": (lambda at: gguf_with(at, 1, text("a") + struct.pack("<I", 5)), "the most is 4"),
    "head size": (lambda at: configured(at, head_dim=1026), "1024"),
    "context": (lambda at: configured(at, max_position_embeddings=(1 << 24) + 1), "16777216"),
    "experts": (
        lambda at: configured(at, model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], num_experts=1025),
        "1024",
    ),
    "taps": (
        lambda at: configured(
            at,
            model_type="qwen3_5_text",
            architectures=["Qwen3_5ForCausalLM"],
            linear_conv_kernel_dim=17,
            num_hidden_layers=4,
        ),
        "16",
    ),
    "an encoder's context": (
        lambda at: encoder(at, architectures=["BertModel"], max_position_embeddings=16_385),
        "16384",
    ),
    "labels": (lambda at: encoder(at, architectures=["BertForSequenceClassification"], num_labels=65_537), "65536"),
    "a token": (lambda at: tokenizer(at, ["a" * 16_385]), "16384"),
    "keys": (
        lambda at: ["serve", at, "--port=0", "--api-key-file", written(at / "k", "\n".join(map(str, range(10_001))))],
        "10000",
    ),
    "a key file": (lambda at: ["serve", at, "--port=0", "--api-key-file", sparse(at / "k", 1 << 32)], "256 MiB"),
    "served models": (lambda at: ["serve", *(f"m{i}={at}" for i in range(65)), "--port=0"], "at most 64 "),
    "tuned models": (lambda at: ["tune", *[at] * 9], "at most 8 "),
    "phases": (lambda at: ["isolate", written(at / "r.json", json.dumps(run_of(traffic(5, 4), (4,) * 1001)))], "1000"),
    "a workload's line": (lambda at: tasks(at, sparse(at / "w.jsonl", (256 << 20) + 1, b"{")), "256 MiB"),
    "turns": (lambda at: entry(at, turns=["Hi"] * 1001), "1000"),
    "a prompt's tokens": (lambda at: entry(at, input_length=(1 << 22) + 1, output_length=1), "4194304"),
    "an expected answer": (lambda at: entry(at, prompt="Hi", answer="a" * ((1 << 20) + 1)), "1 MiB"),
    "layers": (lambda at: configured(at, num_hidden_layers=1025), "1024"),
    "heads": (lambda at: configured(at, num_attention_heads=1025), "1024"),
    "width": (lambda at: configured(at, hidden_size=65_537), "65536"),
    "inner width": (lambda at: configured(at, intermediate_size=1_048_577), "1048576"),
    "vocabulary": (lambda at: configured(at, vocab_size=4_194_305), "4194304"),
    "a run file": (lambda at: ["isolate", sparse(at / "run.json", 4001 << 20, b"{")], "4000 MiB"),
    "runs": (
        lambda at: ["report", *[written(at / "r.json", json.dumps(run_of(traffic(5, 4))))] * 101, "-o", at / "r.html"],
        "at most 100 ",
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
    "a chain": ("{{ 1" + " + 1" * 501 + " }}", "500"),
    "nested lists": ("{% set n = namespace(a=[]) %}{% for i in range(257) %}{% set n.a = [n.a] %}{% endfor %}", "256"),
    "arguments": ("{{ range(*range(1001)) }}", "1000"),
    "an integer": ("{{ 2 ** 127 }}", "126"),
    "precision": ("{{ '%.1001f' % 1.0 }}", "1000"),
    "decimals": ("{{ 1.5 | round(309) }}", "308"),
    "memory": (
        "{% set n = namespace(a=[]) %}{% for i in range(20) %}{% set n.a = n.a + ['a' * 30000000] %}{% endfor %}",
        "536870912",
    ),
    "steps": ("{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}", "50000000"),
}
# These are found only by reading what comes before them.
COUNTS = {
    "tokens": (lambda at: tokenizer(at, map("{:x}.".format, range(1 << 21))), "from 0 to 2097150"),
    "merges": (lambda at: tokenizer(at, merges=[["t", "h"]] * (1 << 22)), "4194303"),
    "conversations": (lambda at: tasks(at, written(at / "w.csv", "prompt,answer\n" + "a,b\n" * 2_000_001)), "2000000"),
}
LOADS = {
    "--requests=2000001": "2000000",
    "--concurrency=100001": "100000",
    "--rate=100001": "100000",
    "--duration=169h": "168",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused_without_being_read(miser, folder, name):
    make, cause = FILES[name]
    assert_refused([*COMMAND_CAP, miser, *make(folder)], cause)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_past_a_limit_is_refused(miser, folder, name):
    source, cause = TEMPLATES[name]
    assert_refused([*SERVER_CAP, miser, *templated(folder, source)], cause)


@pytest.mark.parametrize("name", COUNTS)
def test_too_many_entries_are_refused(miser, folder, name):
    make, cause = COUNTS[name]
    assert_refused([*SERVER_CAP, miser, *make(folder)], cause)


def test_too_much_text_is_refused(miser, folder):
    assert_refused([*SERVER_CAP, miser, "tokenize", folder], "64 MiB", "a" * ((64 << 20) + 1))
    swelling = tokenizer(folder, normalizer={"type": "Replace", "pattern": {"String": "a"}, "content": "b" * 1024})
    assert_refused([*SERVER_CAP, miser, *swelling], "256 MiB", "a" * ((256 << 10) + 1))


@pytest.mark.parametrize("flag", LOADS)
def test_a_load_past_a_limit_is_refused(miser, url, flag):
    assert_refused([*COMMAND_CAP, miser, "measure", url, flag], LOADS[flag])


def test_too_many_upstreams_are_refused(miser, url):
    assert_refused([*COMMAND_CAP, miser, "edge", *[url] * 1025, "--port=0"], "1024")
