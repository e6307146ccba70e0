"""No text is prefilled twice: not within a page, between turns, when sent ahead, or after a restart."""

import json
import os
import re
import signal
import subprocess
from contextlib import closing, contextmanager

import anthropic
import numpy as np
import pytest
import torch
from families import FAMILIES
from running_server import CHAT, COMPLETIONS, MODEL, bearer, chat_body, eventually, serving
from small_language_models import ROWS, language_model, random_text
from test_family_serving import cached, said

PROMPT = np.random.default_rng(0).integers(0, 256, 300).tolist()
KINDS = {
    "dense": {},
    "windows": FAMILIES["gemma4-layer-inputs"] | {"vocab_size_per_layer_input": ROWS},
    "recurrent": FAMILIES["qwen3.5"],
}
COLD = {"cache_prompt": False, "speculate": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        kind: language_model(tmp_path_factory.mktemp(kind), **KINDS[kind] | {"eos_token_id": 257}) for kind in KINDS
    }


@pytest.fixture
def serve(miser, models, tmp_path):
    @contextmanager
    def start(*flags, kind="dense"):
        with serving([miser, "serve", f"{MODEL}={models[kind]}", "--ctx=400", *flags], tmp_path) as server:
            yield server

    return start


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "cache"


def ask(server, prompt, headers=None, **fields):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 2}
    return server.send(COMPLETIONS, body | fields, headers).json


def metric(server, name):
    return float(re.search(rf"^miser_{name}\b\S* (\S+)$", server.send("/metrics").text, re.M)[1])


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("dense", "--kv=f16"), ("dense", "--kv=q16"), ("windows", "--kv=q8"), ("dense", "--isa=reference")],
)
def test_a_prefix_is_reused_to_the_token_with_the_same_bits(serve, kind, flags):
    with serve(flags, kind=kind) as server:
        ask(server, PROMPT[:100])
        for same in (1, 31, 32, 33, 62, 63, 97, 100):
            prompt = [*PROMPT[:same], 256, *PROMPT[same : same + 3]]
            reply = ask(server, prompt)
            assert cached(reply) == same
            assert said(reply) == said(ask(server, prompt, **COLD))


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_computes_only_its_message_and_a_message_sent_ahead_only_a_token(serve, kind):
    def turn(**fields):
        return server.send(CHAT, chat_body(chat, logprobs=True, ignore_eos=True, **fields)).json

    def check(uncached):
        reply = turn(choice=["Indeed"])
        assert reply["usage"]["prompt_tokens"] - cached(reply) == uncached
        assert said(reply) == said(turn(choice=["Indeed"], **COLD))

    chat = [{"role": "user", "content": random_text(70)}]
    with serve("--no-speculate", kind=kind) as server:
        reply = turn(choice=["Yes"])
        eventually(lambda: metric(server, "steps_total") > reply["usage"]["completion_tokens"])
        chat += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]
        check(4 + 2)

        chat[-1]["content"] = random_text(50, seed=1)
        ahead = turn(max_tokens=0)
        assert (ahead["choices"][0]["finish_reason"], ahead["usage"]["completion_tokens"]) == ("length", 0)
        check(1)


def test_a_recurrent_model_goes_on_from_a_prompt_that_is_shorter_than_its_convolution(serve):
    with serve(kind="recurrent") as server:
        for length in range(1, 7):
            ask(server, PROMPT[:length], max_tokens=0, cache_salt=str(length))
            reply = ask(server, PROMPT[:40], cache_salt=str(length))
            assert (cached(reply), said(reply)) == (length - 1, said(ask(server, PROMPT[:40], **COLD)))


def test_every_api_can_prefill_ahead_and_that_is_no_part_of_the_latency_or_the_recording(serve, tmp_path):
    with serve("--response-cache", "--record", tmp_path / "traffic.jsonl") as server:
        messages = [{"role": "user", "content": random_text(50)}]
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        whole = claude.messages.create(model=MODEL, messages=messages, max_tokens=0)
        assert (whole.content[0].text, whole.stop_reason, whole.usage.output_tokens) == ("", "max_tokens", 0)
        for _ in range(2):
            chunks = list(server.chat(messages, max_tokens=0, stream=True))
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ""
            assert chunks[-1].timings["response_cache"] == "bypassed"
        warmed = server.client.responses.create(model=MODEL, input=messages, prompt_cache_options={"prewarm": True})
        assert (warmed.usage.output_tokens, warmed.output_text) == (0, "")
        assert server.chat(messages, max_tokens=0).service_tier == "flex"
        assert server.chat(messages).timings["prompt_n"] == 1
        assert metric(server, "time_to_first_token_seconds_count") == 1
    assert len((tmp_path / "traffic.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_comes_from_the_disk_after_a_restart_with_the_same_bits(serve, folder, kind):
    with serve("--cache-dir", folder, kind=kind) as server:
        first = ask(server, PROMPT)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    with serve("--cache-dir", folder, kind=kind) as server:
        again = ask(server, PROMPT)
        assert (cached(first), cached(again), said(again)) == (0, 288, said(first))
        assert cached(ask(server, PROMPT, cache_salt="other")) == 0
        assert metric(server, "disk_faults_total") == 0


def test_other_weights_or_numerics_miss(serve, miser, folder, tmp_path):
    with serve("--cache-dir", folder, "--kv=f16") as server:
        ask(server, PROMPT)
    for flags in (["--kv=q16"], ["--kv=f16", "--quant=q4_0"], ["--kv=f16", "--isa=portable"]):
        with serve("--cache-dir", folder, *flags) as server:
            assert cached(ask(server, PROMPT)) == 0, flags
    other = language_model(tmp_path / "other", dtype=torch.bfloat16)
    with serving(
        [miser, "serve", f"{MODEL}={other}", "--ctx=400", "--kv=f16", "--cache-dir", folder], tmp_path
    ) as server:
        assert cached(ask(server, PROMPT)) == 0


def test_a_key_keeps_its_own_pages_whatever_its_place_in_the_list(serve, folder):
    with serve("--cache-dir", folder, "--api-key=first", "--api-key=second") as server:
        ask(server, PROMPT, bearer("first"))
        ask(server, PROMPT[::-1], bearer("first"), cache_prompt=False)
    assert len(list(folder.iterdir())) == 9
    with serve("--cache-dir", folder, "--api-key=second", "--api-key=first") as server:
        assert [cached(ask(server, PROMPT, bearer(key))) for key in ("second", "first")] == [0, 288]


def test_it_outlasts_unloading_and_warm_prompts_come_from_it(serve, folder, tmp_path):
    (tmp_path / "system.txt").write_text(random_text(100))
    flags = ["--cache-dir", folder, "--warm", tmp_path / "system.txt", "--on-demand", MODEL, "--unload-after=100ms"]
    with serve(*flags) as server:
        first = ask(server, PROMPT)
        server.await_log("(unloaded)")
        again = ask(server, PROMPT)
        assert (cached(again), said(again)) == (288, said(first))
    with serve(*flags[:4]) as server:
        assert metric(server, "disk_pages_read_total") == 3


@pytest.mark.parametrize(("kind", "reused"), [("windows", 94), ("recurrent", 64)])
def test_a_warm_prompt_from_the_disk_serves_a_prompt_that_leaves_it_before_its_last_page(
    serve, folder, kind, reused, tmp_path
):
    (tmp_path / "warm.json").write_text(json.dumps({"prompt": PROMPT[:100]}))
    for salt in ("before", "after"):
        with serve("--cache-dir", folder, "--warm", tmp_path / "warm.json", kind=kind) as server:
            assert cached(ask(server, [*PROMPT[:94], 256, 256], cache_salt=salt)) == reused


def test_killing_the_server_while_it_writes_loses_only_that_page(serve, folder):
    prompts = [np.random.default_rng(seed).integers(0, 256, 390).tolist() for seed in range(12)]
    with serve("--cache-dir", folder) as server:
        # It is frozen again and again, until that is in the middle of a file.
        for prompt in prompts:
            with closing(server.begin(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})) as connection:
                connection.getresponse()
                server.process.send_signal(signal.SIGSTOP)
            for _ in range(50):
                os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
                if list(folder.glob("*.tmp")) and list(folder.glob("*.kv")):
                    break
                server.process.send_signal(signal.SIGCONT)
                server.process.send_signal(signal.SIGSTOP)
            else:
                server.process.send_signal(signal.SIGCONT)
                continue
            break
        server.kill()
    whole = len(list(folder.glob("*.kv")))
    assert len(list(folder.glob("*.tmp"))) == 1
    with serve("--cache-dir", folder) as server:
        assert not list(folder.glob("*.tmp"))
        replies = [ask(server, prompt) for prompt in prompts]
        assert metric(server, "disk_pages_read_total") == whole
        assert metric(server, "disk_faults_total") == 0
        assert [said(reply) for reply in replies] == [said(ask(server, prompt, **COLD)) for prompt in prompts]


def test_a_folder_that_fails_costs_only_the_cache(serve, folder):
    with serve("--cache-dir", folder) as server:
        folder.rmdir()
        folder.write_text("in the way")
        assert said(ask(server, PROMPT)) == said(ask(server, PROMPT, **COLD))
        assert str(folder) in server.await_log(r"--cache-dir: (.*)")
        folder.unlink()
        ask(server, PROMPT)
        eventually(lambda: metric(server, "disk_pages_written_total") == 9)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cache-dir", __file__], "as a folder"),
        (["--cache-dir-size=1GiB"], "no use without --cache-dir"),
        (["--cache-dir=cache", "--no-prefix-cache"], "no use with --no-prefix-cache"),
        (["--cache-dir=cache", "--isa=reference"], "this back end"),
    ],
)
def test_a_cache_that_cannot_work_stops_the_start(miser, models, flags, cause, tmp_path):
    command = [miser.resolve(), "serve", models["dense"], "--port=0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert done.returncode != 0 and cause in done.stderr


def test_a_configs_tilde_is_the_home_folder(miser, models, tmp_path):
    (tmp_path / "miser.yaml").write_text("cache_dir: ~/prefixes\n")
    command = [miser, "serve", models["dense"], "--config", tmp_path / "miser.yaml"]
    with serving(command, tmp_path, os.environ | {"HOME": str(tmp_path)}):
        assert (tmp_path / "prefixes").is_dir()
