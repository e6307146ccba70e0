"""Scores in `miser measure`, and what `reassess` and `report` make of them."""

import csv
import json

import pytest
from quiz import answering, run, task_file
from scripted_endpoint import Answer, scripted_endpoint

ENTRIES = [{"answer": "yes", "tag": "hi" if i % 4 == 0 else "en"} for i in range(60)]


@pytest.fixture
def measure(miser, tmp_path):
    """Gives the run, and how the command ended."""
    workload = task_file(tmp_path / "tasks.jsonl", ENTRIES)

    def against(reply, *flags, name="run", requests=60):
        path = tmp_path / f"{name}.json"
        load = ["--workload", workload, "--requests", requests, "--concurrency", 4, "--cold-requests", 0]
        with scripted_endpoint(answering(reply)) as (url, _):
            done = run(miser, "measure", url, *([] if "--like" in flags else load), "-o", path, *flags)
        return json.loads(path.read_text()) if path.exists() else None, done

    return against


def test_replies_are_scored_by_tag_and_a_repeated_task_counts_once(measure, miser, tmp_path):
    document, done = measure(lambda i: Answer([], 500) if i == 1 else "no" if i % 4 == 0 else "yes", requests=120)
    accuracy = document["summary"]["accuracy"]
    assert (document["scorer"], document["summary"]["quality"]) == ("contains", pytest.approx(44 / 60))
    assert (accuracy["tasks"], accuracy["requests"], accuracy["failed"]) == (60, 120, 2)
    assert [(tag["tag"], tag["mean"]) for tag in accuracy["tags"]] == [("en", pytest.approx(44 / 45)), ("hi", 0)]
    assert "hi 15 0.0% (0.0–20.4)" in " ".join(done.stdout.split())

    assert run(miser, "report", tmp_path / "run.json", "-o", tmp_path / "run.csv").returncode == 0
    rows = list(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))
    assert {(row["tag"], row["outcome"], row["score"]) for row in rows} == {
        ("en", "ok", "1"),
        ("en", "http", "0"),
        ("hi", "ok", "0"),
    }


@pytest.mark.parametrize("flags", [["--output-tokens", "5"], ["--extra-body", '{"ignore_eos": true}']])
def test_a_reply_of_forced_length_is_not_scored(measure, flags):
    document, done = measure(lambda i: "yes", *flags, requests=4)
    assert (document["summary"]["accuracy"], document["scorer"]) == (None, "")
    assert f"{flags[0]} forces their length" in done.stderr
    assert measure(lambda i: "yes", *flags, "--scorer", "exact")[1].returncode == 2


def test_a_salt_in_the_prompt_is_owned_up_to(measure):
    for flags, warned in [([], True), (["--salt", "off"], False), (["--scorer", "none"], False)]:
        warnings = measure(lambda i: "yes", *flags, requests=4)[0]["summary"]["warnings"]
        assert any("random words" in warning for warning in warnings) == warned


def test_a_reply_that_cannot_be_scored_is_wrong_and_does_not_cost_the_run(measure):
    document, done = measure(lambda i: "yes" + " no" * 400_000 * (i == 0), requests=4)
    assert (done.returncode, document["summary"]["quality"]) == (0, 0.75)
    assert "could not be scored, and count as wrong: the reply is longer than 1" in done.stderr


def quality_checks(miser, tmp_path):
    done = run(miser, "reassess", tmp_path / "before.json", tmp_path / "after.json", "--json")
    document = json.loads(done.stdout)
    checks = {check["tag"]: check["direction"] for check in document["checks"] if check["metric"] == "quality"}
    return done.returncode, checks, " ".join(document["warnings"])


def test_a_loss_in_one_tag_fails_the_gate_though_the_mean_stays(measure, miser, tmp_path):
    measure(lambda i: "no" if i % 4 == 1 else "yes", "--scorer", "exact", name="before")
    after, _ = measure(lambda i: "no" if i % 4 == 0 else "yes", "--like", tmp_path / "before.json", name="after")
    assert after["scorer"] == "exact"
    assert quality_checks(miser, tmp_path)[:2] == (3, {None: "same", "en": "better", "hi": "worse"})


def test_tasks_are_paired_in_any_order_but_not_across_scorers(measure, miser, tmp_path):
    measure(lambda i: "yes" if i < 30 else "no", name="before")
    measure(lambda i: "yes" if i < 20 else "no", "--shuffle", name="after")
    assert quality_checks(miser, tmp_path)[1][None] == "worse"  # unpaired, p would be 0.1
    measure(lambda i: "no", "--scorer", "f1", name="after")
    _, checks, warnings = quality_checks(miser, tmp_path)
    assert checks == {} and "The scorers differ" in warnings
