"""A real model behind keys, caches, guesses and limits. No test here asserts a speed."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from playwright.sync_api import expect, sync_playwright
from running_server import CHAT, MODEL, PATIENCE, STORY, chat_body, eventually, serving
from safetensors.torch import load_file, save_file

PROMTOOL = Path(__file__).resolve().parent.parent / "build/promtool"
ALICE, BOB = "key-of-alice", "key-of-bob"
RULES = "You are the harbour's clerk. " + " ".join(f"Berth {n} takes ships of {10 * n} metres." for n in range(1, 9))
TEXT = " ".join(f"On day {n} the keeper lit the lamp and counted {3 * n} ships." for n in range(1, 7))
SAMPLINGS = [{}, {"temperature": 0.9, "seed": 7, "top_k": 40, "repetition_penalty": 1.05}]


@pytest.fixture(scope="module")
def server(miser, smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    (folder / "keys.txt").write_bytes(f"\ufeff# the second tenant\r\n\r\n {BOB} \r\n".encode())
    (folder / "rules.txt").write_text(RULES + "\n")
    command = [miser, "serve", f"{MODEL}={smollm}", f"--api-key={ALICE}", f"--api-key-file={folder / 'keys.txt'}"]
    with serving([*command, f"--warm={folder / 'rules.txt'}", "--slo=ttft.p95=10m,itl.p99=1m"], folder) as running:
        running.client.api_key = ALICE
        yield running


def ask(server, key, content, **fields):
    return server.send(CHAT, chat_body(content, **fields), {"Authorization": f"Bearer {key}"})


def cached(reply):
    assert reply.json["timings"]["cache_n"] == reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply.json["timings"]["cache_n"]


def scored(server, content, **fields):
    return server.chat(content, **{"max_tokens": 40, "ignore_eos": True, "logprobs": True, "top_logprobs": 3, **fields})


def tokens(reply):
    return reply.choices[0].logprobs.content


def test_only_probes_and_the_page_need_no_key(server):
    for path in ("/health", "/health/live", "/"):
        assert server.send(path).status == 200
    for path, body in (("/v1/models", None), ("/tokenize", {"content": "a"}), (CHAT, chat_body())):
        for headers in ({}, {"Authorization": f"Bearer {ALICE}x"}, {"Authorization": f"Basic {ALICE}"}):
            reply = server.send(path, body, headers)
            assert (reply.status, reply.json["error"]["code"]) == (401, "invalid_api_key")
            assert ALICE not in reply.text
        assert server.send(path, body, {"x-api-key": BOB}).status == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_the_page_asks_for_a_key(server):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path="/usr/bin/chromium").new_page()
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.get_by_label("API key").fill(BOB)
        page.get_by_label("Message").fill("Say hi.")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("p.assistant")).not_to_be_empty(timeout=1000 * PATIENCE)


def test_a_prefix_is_shared_within_a_key_and_a_salt(server):
    text = "Tenants. " + TEXT
    assert [cached(ask(server, key, text)) > 64 for key in (ALICE, BOB, ALICE)] == [False, False, True]
    # All that another salt finds is the template's opening, which the pinned prompt has too.
    opening = cached(ask(server, ALICE, "Something else.", cache_salt="a third"))
    assert cached(ask(server, ALICE, text, cache_salt="another")) == opening < 8
    assert cached(ask(server, ALICE, text, cache_prompt=False)) == 0


def test_a_pinned_prompt_is_cached_for_every_key_and_salt(server):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Which berth is longest?"}]
    pinned = int(server.await_log(r"pinned (\d+) tokens"))
    assert pinned >= 96
    shared = pinned - 6  # the pinned prompt goes on with the end of an empty message and the opening of a reply
    assert [cached(ask(server, key, messages, cache_salt=key)) for key in (ALICE, BOB)] == [shared, shared]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_tokens_and_logprobs_are_the_same_cold_cached_and_speculated(server, sampling):
    prompt = "Repeat this text exactly: " + TEXT
    sampling = {**sampling, "cache_salt": repr(sampling)}
    cold = scored(server, prompt, cache_prompt=False, speculate=False, **sampling)
    assert cold.timings["draft_n"] == 0
    said = cold.choices[0].message.content
    others = [
        scored(server, prompt, prediction={"type": "content", "content": guess}, **sampling)
        for guess in (said, said.replace("e", "a", 3), "")
    ]
    assert all(tokens(other) == tokens(cold) for other in others)
    assert others[1].timings["cache_n"] > 64
    assert others[0].usage.completion_tokens_details.accepted_prediction_tokens > 0

    history = [{"role": "user", "content": prompt}, {"role": "assistant", "content": said}]
    history.append({"role": "user", "content": "Go on."})
    next_turn = scored(server, history, **sampling)
    assert next_turn.timings["cache_n"] > cold.usage.prompt_tokens
    assert tokens(next_turn) == tokens(scored(server, history, cache_prompt=False, speculate=False, **sampling))


def test_scarce_pages_and_a_draft_model_change_no_token(server, miser, smollm, tmp_path):
    """The draft is the model's first two layers, so most of its guesses are wrong."""
    draft = tmp_path / "draft"
    draft.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (draft / name).symlink_to(smollm / name)
    config = json.loads((smollm / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    weights = load_file(smollm / "model.safetensors")
    kept = {name: tensor for name, tensor in weights.items() if not re.search(r"layers\.([2-9]|\d\d)\.", name)}
    save_file(kept, draft / "model.safetensors")

    asked = [(f"{n}. {STORY}", {**sampling, "max_tokens": 110}) for n in range(2) for sampling in SAMPLINGS]
    alone = [tokens(scored(server, text, cache_prompt=False, speculate=False, **fields)) for text, fields in asked]
    command = [miser, "serve", f"{MODEL}={smollm}", f"--draft={draft}", "--kv-memory=6000KiB"]
    with serving(command, tmp_path) as tight, ThreadPoolExecutor(len(asked)) as pool:
        assert list(pool.map(lambda each: tokens(scored(tight, each[0], **each[1])), asked)) == alone
        assert not re.search(r"^miser_preemptions_total\S+ 0$", tight.send("/metrics").text, re.MULTILINE)
        tight.await_load(kv_pages_used=0)


def test_an_unreachable_deadline_is_refused_before_any_stream(server):
    reply = ask(server, ALICE, "Deadline. " + TEXT * 40, deadline_ms=1, stream=True)
    assert (reply.status, reply.json["error"]["code"]) == (429, "deadline_unreachable")
    assert int(reply.headers["Retry-After"]) >= 1
    assert server.chat(deadline_ms=600_000, service_tier="priority").service_tier == "priority"


def test_a_timeout_ends_a_reply_with_an_error(server):
    fields = {"max_tokens": None, "ignore_eos": True, "timeout_ms": 200}
    with pytest.raises(openai.APIError, match="200 ms"):
        list(server.chat(stream=True, **fields))
    reply = ask(server, ALICE, STORY, **fields)
    assert (reply.status, reply.json["error"]["code"]) == (504, "timeout")
    server.await_load(running=0)


def test_each_request_gets_a_log_line_without_its_text(server):
    def lines():
        found = [json.loads(line) for line in re.findall(r"^miser: (\{.*)$", server.log.read_text(), re.MULTILINE)]
        return [line for line in found if line["tier"] == "flex" or line["route"] == "/v1/completions"]

    reply = ask(server, BOB, "my private question", service_tier="flex").json
    assert server.send("/v1/completions", {"prompt": "a", "top_p": "private"}, {"x-api-key": BOB}).status == 400
    eventually(lambda: len(lines()) == 2)
    served, invalid = sorted(lines(), key=lambda line: line["received"])
    assert served.items() >= {"model": MODEL, "tenant": 2, "outcome": "ok", **reply["timings"]}.items()
    assert invalid["outcome"] == "invalid"
    assert not any(secret in server.log.read_text() for secret in ("private", ALICE, BOB))


def test_metrics_count_what_replies_report_and_promtool_reads_them(server):
    def sample(name):
        return float(
            re.search(
                rf'^{name}\{{model="{MODEL}"\}} (\S+)$',
                server.send("/metrics", headers={"x-api-key": ALICE}).text,
                re.MULTILINE,
            )[1]
        )

    names = ["miser_prefill_seconds_count", "miser_prefill_seconds_sum", "miser_output_tokens_total"]
    server.await_load(running=0)
    before = [sample(name) for name in names]
    timings = server.chat().timings
    eventually(lambda: sample(names[0]) > before[0])
    added = [sample(name) - old for name, old in zip(names, before, strict=True)]
    assert added == pytest.approx([1, timings["prompt_ms"] / 1000, timings["predicted_n"]], abs=1e-5)

    text = server.send("/metrics", headers={"x-api-key": ALICE}).text
    checked = subprocess.run([PROMTOOL, "check", "metrics"], input=text, capture_output=True, text=True)
    # Gateways look for vLLM's names, in which promtool's style check dislikes the colon.
    assert sorted((checked.stdout + checked.stderr).splitlines()) == [
        f"vllm:{name} metric names should not contain ':'"
        for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    ]


def test_sigterm_drains_streams_until_the_time_is_up(miser, smollm, tmp_path):
    with serving([miser, "serve", f"{MODEL}={smollm}", "--drain-time=4s"], tmp_path) as server:
        endless = server.chat(stream=True, max_tokens=None, ignore_eos=True, temperature=1)
        short = server.chat(stream=True, max_tokens=12, ignore_eos=True)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.send("/health").json["status"] == "draining")
        assert (server.send("/health").status, server.send(CHAT, chat_body()).status) == (503, 503)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("flags", "content", "naming"),
    [
        (["--slo=ttft.p95=fast"], "", "fast"),
        (["--reply-timeout=30"], "", "unit"),
        (["--api-key=twin", "--api-key-file=FILE"], "twin\n", "file.jsonl:1 repeats an earlier key"),
        (["--api-key-file=FILE"], "# none yet\n", "no API key"),
        (["--warm=FILE"], '{"prompt": "a"}\n\n{"messages": 3}\n', "file.jsonl:3"),
        (["--warm=FILE"], '{"prompt": "a", "model": "absent"}\n', "absent"),
        (["--warm=FILE", "--no-prefix-cache"], '{"prompt": "a"}\n', "cache is off"),
        (["--warm=FILE", "--kv-memory=3MiB"], json.dumps({"prompt": [5] * 40}), "--kv-memory"),
        (["--draft=absent", "--no-speculate"], "", "--no-speculate"),
    ],
)
def test_a_bad_setting_stops_the_start_with_one_line(miser, smollm, tmp_path, flags, content, naming):
    (tmp_path / "file.jsonl").write_text(content)
    flags = [flag.replace("FILE", str(tmp_path / "file.jsonl")) for flag in flags]
    done = subprocess.run(
        [miser, "serve", smollm, "--port=0", *flags], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode in (1, 2)
    assert naming in done.stderr.splitlines()[-1]
