"""miser eval --text, against transformers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from generated_models import ModelDriver, transformers_logits
from small_language_models import byte_tokenizer, language_model, random_text
from tokenizers import Tokenizer, processors

PROSE = Path(__file__).parent.parent / "LICENSE"


def evaluate(miser, *arguments):
    return subprocess.run([miser, "eval", *map(str, arguments)], capture_output=True, text=True, timeout=600)


def figures(miser, *arguments):
    done = evaluate(miser, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["text"]


def windows_of(folder, text, length, start=()):
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    room = length - len(start)
    return [[*start, *tokens[at : at + room]] for at in range(0, len(tokens), room)]


def log_probabilities(logits):
    return torch.from_numpy(logits[:-1]).double().log_softmax(-1).numpy()


def surprises(folder, windows):
    return [-log_probabilities(transformers_logits(folder, w))[range(len(w) - 1), w[1:]] for w in windows]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("small"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(random_text(1000))
    return tmp_path / "text.txt"


def test_smollm_agrees_with_transformers(miser, smollm):
    each = surprises(smollm, windows_of(smollm, PROSE.read_text(), 512)[:3])
    (found,) = figures(miser, smollm, "--quant=none", "--text", PROSE, "--windows=3")
    assert (found["tokens"], found["windows"], found["kl"]) == (3 * 511, 3, None)
    assert found["perplexity"]["value"] == pytest.approx(np.exp(np.mean(each)), rel=0.005)
    means = np.mean(each, axis=1)
    student = 4.3027  # from the table, for two degrees of freedom
    interval = np.exp(means.mean() + np.array([-student, student]) * means.std(ddof=1) / 3**0.5)
    assert [found["perplexity"]["low"], found["perplexity"]["high"]] == pytest.approx(interval, rel=0.005)


def test_divergence_is_that_of_the_kernels_logits(miser, build_dir, small, text, tmp_path):
    driver = ModelDriver(build_dir, tmp_path)
    windows = windows_of(small, text.read_text(), 150)
    p = np.concatenate([log_probabilities(transformers_logits(small, w)) for w in windows])
    q = np.concatenate([log_probabilities(driver.logits(small, w, backend="auto", quant="q4_0")) for w in windows])
    kl = (np.exp(p) * (p - q)).sum(-1)
    (found,) = figures(miser, small, "--quant=q4_0", "--reference", small, "--text", text, "--window=150")
    assert found["tokens"] == len(kl)
    assert found["kl"]["value"] == pytest.approx(kl.mean(), rel=0.01)
    assert found["kl"]["low"] < kl.mean() < found["kl"]["high"]
    assert found["kl_p99"] == pytest.approx(np.percentile(kl, 99), rel=0.02)
    assert found["top_token_agreement"]["value"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).mean(), abs=0.003)
    expected = np.exp(np.concatenate(surprises(small, windows)).mean())
    assert found["reference_perplexity"]["value"] == pytest.approx(expected, rel=0.001)


def test_each_window_begins_with_bos_and_may_be_longer_than_the_attention(miser, text, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<|user|> $A", special_tokens=[("<|user|>", 258)])
    folder = language_model(tmp_path / "model", "mistral", tokenizer, sliding_window=37)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|user|>"}')
    expected = np.concatenate(surprises(folder, windows_of(folder, text.read_text(), 500, [258])))
    flags = ["--quant=none", "--window=500", "--step-tokens=8", "--max-sequences=1"]
    (found,) = figures(miser, folder, "--text", text, *flags)
    assert found["tokens"] == len(expected)
    assert found["perplexity"]["value"] == pytest.approx(np.exp(expected.mean()), rel=0.001)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_each_file_gets_its_figures_however_it_was_saved(miser, small, text, tmp_path, newline):
    windows = tmp_path / "windows.txt"
    windows.write_text(text.read_text(), encoding="utf-8-sig", newline=newline)
    clean, saved = figures(miser, small, "--text", text, "--text", windows)
    assert saved == clean | {"file": str(windows)}
    shown = evaluate(miser, small, "--text", text, "--reference", small).stdout
    assert f"{clean['perplexity']['value']:.3f}" in shown
    assert "same top token" in shown


@pytest.mark.parametrize(
    ("content", "flags", "status", "cause"),
    [
        (b"a", [], 1, "too little text"),
        (b"caf\xe9 au lait", [], 1, "UTF-8"),
        (b"a b " * 300, ["--window=600"], 2, "--window must be at most 512"),
        (b"a b c", ["--limit=3"], 2, "--limit applies only with --tasks"),
        (b"a b c", ["--reference=http://127.0.0.1:1"], 2, "an endpoint does not give"),
    ],
)
def test_refusals(miser, small, text, content, flags, status, cause):
    text.write_bytes(content)
    done = evaluate(miser, small, "--text", text, *flags)
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr


def test_a_reference_with_another_vocabulary_is_refused(miser, small, smollm, text):
    done = evaluate(miser, small, "--text", text, "--reference", smollm)
    assert done.returncode == 2
    assert "other tokens" in done.stderr
