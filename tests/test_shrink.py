"""miser shrink: its goals, its calibration text, and what it leaves behind."""

import json
import resource
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from generated_models import ModelDriver, transformers_logits
from safetensors.torch import load_file, save_file
from small_language_models import language_model, random_text
from tokenizers import Tokenizer

ROOT = Path(__file__).parent.parent
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}


class Shrinker:
    def __init__(self, miser, model, folder):
        self.miser, self.model, self.output = miser, model, folder / "out" / "small.gguf"
        self.output.parent.mkdir()
        self.text = folder / "text.txt"
        self.text.write_text(random_text(3500))

    def command(self, *flags):
        return [str(word) for word in (self.miser, "shrink", self.model, "-o", self.output, *flags)]

    def run(self, *flags, **options):
        return subprocess.run(self.command(*flags), capture_output=True, text=True, timeout=900, **options)

    def report(self, *flags):
        done = self.run("--json", *flags)
        assert done.returncode == 0, done.stderr
        assert list(self.output.parent.iterdir()) == [self.output]
        return json.loads(done.stdout)

    def calibrated(self, *flags):
        return self.report("--calibration", self.text, *flags)

    def stored_types(self):
        return {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(self.output).tensors if len(t.shape) == 2}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("wide"), "qwen3", **WIDE)


@pytest.fixture
def shrinker(miser, wide, tmp_path):
    return Shrinker(miser, wide, tmp_path)


def kl_of(report):
    return report["after"]["quality"]["kl"]["value"]


def mean_kl(expected, logits):
    log_p, log_q = (torch.from_numpy(values).double().log_softmax(-1) for values in (expected, logits))
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()


def tokens_of(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("quant", ["q8_0", "q6_k", "q5_k", "q4_k", "iq4_xs", "iq4_nl", "q4_0"])
def test_each_type_beats_rounding_at_load_and_reports_its_divergence(shrinker, build_dir, wide, tmp_path, quant):
    held_out = tmp_path / "held-out.txt"
    held_out.write_text(random_text(400, seed=1))
    report = shrinker.calibrated("--quant", quant, "--text", held_out)
    types = shrinker.stored_types()
    assert types.pop("output.weight") == ("q8_0" if quant == "q8_0" else "q6_k")
    assert set(types.values()) == {quant}
    assert report["after"]["bytes"] == shrinker.output.stat().st_size

    driver, tokens = ModelDriver(build_dir, tmp_path), tokens_of(wide, held_out.read_text())
    expected = transformers_logits(wide, tokens)[:-1, :260]
    found = mean_kl(expected, driver.logits(shrinker.output, tokens, backend="auto")[:-1, :260])
    assert kl_of(report) == pytest.approx(found, rel=0.05)
    plain = driver.logits(wide, tokens, backend="auto", quant="q4_0" if quant.startswith("iq") else quant)
    assert found < mean_kl(expected, plain[:-1, :260])


def test_smollm_loses_far_less_than_by_plain_rounding(miser, smollm, build_dir, tmp_path):
    shrinker = Shrinker(miser, smollm, tmp_path)
    done = shrinker.run("--quant=q4_0", "--calibration-tokens=2048")
    assert done.returncode == 0, done.stderr
    assert "writing calibration text: done" in done.stderr
    for row in ("before ", "before, as served", "after", "the model's own text", "kept at q8_0"):
        assert row in done.stdout

    driver, tokens = ModelDriver(build_dir, tmp_path), tokens_of(smollm, (ROOT / "LICENSE").read_text())[600:1100]
    expected = transformers_logits(smollm, tokens)
    plain = mean_kl(expected, driver.logits(smollm, tokens, backend="auto", threads=2, quant="q4_0"))
    assert mean_kl(expected, driver.logits(shrinker.output, tokens, backend="auto", threads=2)) < 0.7 * plain
    question = [miser, "chat", shrinker.output, "-p", "What is the capital of France?", "--temperature=0"]
    assert "Paris" in subprocess.run(question, capture_output=True, text=True, timeout=120, check=True).stdout


def test_a_size_is_filled_and_its_bytes_go_to_the_matrices_that_matter(miser, wide, tmp_path):
    folder = language_model(tmp_path / "model", "qwen3", **WIDE)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] *= 1e-2
    tensors["model.layers.1.mlp.down_proj.weight"] *= 10
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shrinker = Shrinker(miser, folder, tmp_path)
    uniform = shrinker.calibrated("--quant=q5_k")
    size = uniform["after"]["bytes"]
    mixed = shrinker.calibrated("--size", size)
    assert 0.99 * size < shrinker.output.stat().st_size <= size
    assert kl_of(mixed) < 0.7 * kl_of(uniform)
    types = shrinker.stored_types()
    assert Counter(mixed["tensors"].values()) == Counter(types.values())
    for role in ("gate", "up", "down"):
        assert types[f"blk.0.ffn_{role}.weight"] == "iq4_xs"
        assert types[f"blk.1.ffn_{role}.weight"] in ("q5_k", "q6_k", "q8_0")


def test_a_divergence_is_met_without_wasting_bytes(shrinker):
    loose, tight = (shrinker.calibrated("--max-kl", limit) for limit in (0.01, 0.002))
    assert 0.005 < kl_of(loose) <= 0.01
    assert 0.001 < kl_of(tight) <= 0.002
    assert loose["after"]["bytes"] < tight["after"]["bytes"] == shrinker.output.stat().st_size


def test_a_divergence_that_cannot_be_met_leaves_the_old_file(shrinker):
    shrinker.output.write_text("old")
    done = shrinker.run("--max-kl=1e-6", "--calibration", shrinker.text)
    assert done.returncode == 3
    assert "even q8_0" in done.stderr
    assert [path.read_text() for path in shrinker.output.parent.iterdir()] == ["old"]


def test_the_file_does_not_depend_on_threads_or_line_ends(shrinker):
    shrinker.calibrated("--quant=q4_k", "--threads=1")
    first = shrinker.output.read_bytes()
    shrinker.text.write_text(shrinker.text.read_text(), encoding="utf-8-sig", newline="\r\n")
    shrinker.calibrated("--quant=q4_k", "--threads=2")
    assert shrinker.output.read_bytes() == first


def test_a_workload_calibrates_with_the_models_replies(shrinker, tmp_path):
    workload = tmp_path / "traffic.jsonl"
    system = {"role": "system", "content": random_text(700)}
    chats = [[system, {"role": "user", "content": random_text(30, seed)}] for seed in range(1, 7)]
    entries = [{"messages": chat} for chat in chats] + [{"prompt": random_text(20, seed)} for seed in range(20)]
    workload.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    report = shrinker.report("--quant=q4_0", "--calibration", workload)
    prompts = 6 * 384 + 400 + 20 * 45  # at most: each chat's end, their common start once, and the short ones
    assert report["calibration"]["tokens"] + report["after"]["quality"]["tokens"] > prompts
    assert report["after"]["decode_tokens_per_s"] > 0 < report["before"]["prefill_tokens_per_s"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_it_leaves_nothing_that_passes_for_a_model(shrinker, stop):
    shrinker.text.write_text(random_text(30_000))
    command = shrinker.command("--quant=q4_k", "--calibration", shrinker.text)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "running the original" in process.stderr.readline()
        while not any(path.stat().st_size for path in shrinker.output.parent.iterdir()):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(stop)
        assert process.wait(120) == (-stop if stop == signal.SIGKILL else 1)
    left = [(path.suffix, path.read_bytes()[:4]) for path in shrinker.output.parent.iterdir()]
    assert left == ([(".tmp", bytes(4))] if stop == signal.SIGKILL else [])


def test_a_write_that_fails_leaves_nothing(shrinker):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    done = shrinker.run("--quant=q4_k", "--calibration", shrinker.text, preexec_fn=limit)
    assert done.returncode == 1
    assert f"cannot write {shrinker.output}: File too large" in done.stderr
    assert list(shrinker.output.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ([], 2, "exactly one of --quant, --max-kl and --size"),
        (["--quant=q4_k", "--size=1GB"], 2, "exactly one"),
        (["--quant=q3_k"], 2, "iq4_xs"),
        (["--size=100kB"], 2, "with 4 bits throughout"),
        (["--quant=q4_k", "--calibration=absent.txt"], 1, "absent.txt"),
        (["--quant=q4_k", "--calibration", ROOT / ".gitignore"], 1, "the calibration text has only"),
        (["--quant=q4_k", "-o", "/absent/small.gguf"], 1, "cannot write /absent/small.gguf"),
        (["--quant=q4_k", "-o", ROOT], 2, "not a regular file"),
    ],
)
def test_refusals(shrinker, flags, status, cause):
    done = shrinker.run(*flags)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)
    assert cause in done.stderr
    assert list(shrinker.output.parent.iterdir()) == []


def test_it_does_not_overwrite_its_input(shrinker):
    shrinker.calibrated("--quant=q8_0")
    shrinker.model = shrinker.output
    assert "is the model itself" in shrinker.run("--quant=q4_k").stderr


@pytest.mark.parametrize("tensor", ["model.layers.1.mlp.up_proj", "model.embed_tokens", "lm_head"])
def test_weights_that_are_not_finite_are_an_error(miser, tmp_path, tensor):
    folder = language_model(tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{tensor}.weight"][5, 5] = np.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shrinker = Shrinker(miser, folder, tmp_path)
    done = shrinker.run("--quant=q4_0", "--calibration", shrinker.text)
    assert done.returncode == 1
    assert f"{tensor}.weight has values that are not finite" in done.stderr
    assert list(shrinker.output.parent.iterdir()) == []
