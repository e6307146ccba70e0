"""What `miser bench` and bench/compare.py report. No test here asserts a speed."""

import json
import subprocess
from pathlib import Path

import compare
import pytest


def bench(miser, model, *flags):
    return subprocess.run([miser, "bench", model, "--rounds", "1", *flags], capture_output=True, text=True)


def test_the_report_counts_the_models_real_work(miser, smollm):
    flags = ["--cases", "prefill-8,decode-3-streams-at-5", "--decode-tokens", "4", "--profile", "--json"]
    prefill, decode = json.loads(bench(miser, smollm, *flags).stdout)["cases"]
    assert (prefill["name"], decode["name"]) == ("prefill-8", "decode-3-streams-at-5")

    config = json.loads((smollm / "config.json").read_text())
    head_weights = config["vocab_size"] * config["hidden_size"]
    for row, steps, outputs in ((prefill, 1, 1), (decode, 4, 12)):
        (head,) = (op for op in row["ops"] if op["name"] == "output head")
        assert head["gop_per_s"] * head["ms"] * 1e6 == pytest.approx(2 * head_weights * outputs)
        assert head["gb_per_s"] * head["ms"] * 1e6 == pytest.approx(head_weights * 34 / 32 * steps)
        assert row["memory_share"] == pytest.approx(row["gb_per_s"] / row["ceilings"]["memory_gb_per_s"])
        assert sum(op["time_share"] for op in row["ops"]) == pytest.approx(1)
    assert sum(op["ms"] for op in decode["ops"]) <= 1000 * 12 / decode["tokens_per_s"]


def test_the_table_has_a_row_for_each_case(miser, smollm):
    lines = bench(miser, smollm, "--cases", "prefill-2,decode", "--decode-tokens", "2").stdout.splitlines()
    assert [line.split()[0] for line in lines[2:]] == ["case", "prefill-2", "decode"]


@pytest.mark.parametrize(
    ("flags", "naming"),
    [
        (["--cases", "decode,prefill"], "'prefill'"),
        (["--cases", "decode-0-streams"], "decode-0-streams"),
        (["--cases", "prefill-100", "--ctx", "64"], "--ctx"),
        (["--cases", "decode-9-streams", "--max-sequences", "8"], "--max-sequences"),
    ],
)
def test_a_case_that_cannot_run_is_a_usage_error(miser, smollm, flags, naming):
    done = bench(miser, smollm, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert naming in done.stderr.splitlines()[-1]


def test_a_comparison_takes_the_median_of_each_rounds_ratio_to_its_best_peer():
    speeds = [(10, 5, 2), (30, 4, 10), (4, 1, 4)]
    rounds = [
        {"miser": {"decode": m, "decode:share": 0.5}, "a": {"decode": a}, "b": {"decode": b}} for m, a, b in speeds
    ]
    assert (
        compare.table_row(Path("m.gguf"), "decode", rounds) == "| m | decode | 10.0 | 5.0 (b) | 2.00 | 50% of memory |"
    )


def test_only_peers_near_the_best_repeat_a_case():
    names = ["prefill-512", "decode", "launch"]
    first = {
        "miser": {"prefill-512": 90, "decode": 9, "launch": 0.1},
        "a": {"prefill-512": 10, "decode": 1, "launch": 2},
        "b": {"prefill-512": 9, "decode": 5, "launch": 1},
        "c": {"prefill-512": 7, "decode": 3},
    }
    assert compare.cases_for("c", names, []) == names
    assert [compare.cases_for(engine, names, [first]) for engine in first] == [names, ["prefill-512"], names, []]
