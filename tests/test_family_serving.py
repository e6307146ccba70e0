"""Served models of every family say the same, to the bit, whether batched, cached, preempted or speculated."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from families import FAMILIES
from generated_models import edit_json
from running_server import CHAT, COMPLETIONS, MODEL, chat_body, serving
from small_language_models import ROWS, language_model

REPLY = 100
PREFIX = np.random.default_rng(0).integers(0, 256, 100).tolist()
PROMPTS = [PREFIX + np.random.default_rng(seed).integers(0, 256, 40).tolist() for seed in (1, 2, 3)]


@pytest.fixture
def serve(miser, tmp_path):
    @contextmanager
    def start(name, *flags):
        settings = FAMILIES[name] | {"vocab_size_per_layer_input": ROWS, "eos_token_id": 257}
        folder = language_model(tmp_path / "model", **settings)
        with serving([miser, "serve", f"{MODEL}={folder}", "--ctx=400", *flags], tmp_path) as server:
            yield server

    return start


def ask(server, prompt, **fields):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": REPLY, "ignore_eos": True, "seed": 1, "logprobs": 2}
    return server.send(COMPLETIONS, body | fields).json


def said(reply):
    return reply["choices"][0]["logprobs"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_does_not_depend_on_how_it_is_scheduled(serve, name):
    with serve(name, "--max-sequences=2", "--step-tokens=48") as server, ThreadPoolExecutor(3) as pool:
        alone = [said(ask(server, prompt, cache_prompt=False, speculate=False)) for prompt in PROMPTS]
        for _ in range(2):
            replies = list(pool.map(lambda prompt: ask(server, prompt), PROMPTS))
            assert [said(reply) for reply in replies] == alone
        assert [cached(reply) for reply in replies] == [128] * 3

        # These short steps end so soon that only some of the attempts meet.
        while metric(server, "preemptions") == 0:
            slow = [pool.submit(ask, server, prompt, service_tier="flex", speculate=False) for prompt in PROMPTS[:2]]
            while not all(each.done() for each in slow):
                ask(server, [1], max_tokens=1)
            assert [said(each.result()) for each in slow] == alone[:2]


def metric(server, word):
    lines = server.send("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("miser") and word in line)


@pytest.mark.parametrize("name", ["gemma4-layer-inputs", "qwen3-moe", "qwen3.5"])
def test_drafts_that_are_partly_wrong_change_nothing(serve, name):
    letters = {"logit_bias": dict.fromkeys(map(str, range(64, 83)), 100), "logprobs": True, "seed": 1}
    body = chat_body("Hi", max_tokens=200, temperature=1, cache_prompt=False, **letters)
    with serve(name) as server:
        (alone,) = server.send(CHAT, body | {"speculate": False}).json["choices"]
        guess = "".join("!" if at % 25 == 24 else letter for at, letter in enumerate(alone["message"]["content"]))
        reply = server.send(CHAT, body | {"prediction": {"type": "content", "content": guess}}).json
    assert reply["choices"] == [alone]
    counts = reply["usage"]["completion_tokens_details"]
    assert counts["accepted_prediction_tokens"] > 0 and counts["rejected_prediction_tokens"] > 0


def test_an_image_is_refused(serve):
    parts = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with serve("gemma3") as server:
        reply = server.send(CHAT, chat_body([{"role": "user", "content": parts}]))
    assert (reply.status, reply.json["error"]["param"]) == (400, "messages[0].content[1].type")
    assert "image" in reply.json["error"]["message"]


def test_a_control_token_may_lack_a_row_in_the_model_or_in_its_draft(miser, tmp_path):
    whole, short = (language_model(tmp_path / str(rows), vocab_size=rows, **FAMILIES["qwen3.5"]) for rows in (260, 259))
    with serving([miser, "serve", f"{MODEL}={short}", "--draft", whole], tmp_path) as server:
        assert "0 to 258" in ask(server, [259])["error"]["message"]
        reply = server.send(COMPLETIONS, {"prompt": "Hi", "structured_outputs": {"choice": ["yes", "no"]}})
        assert reply.json["choices"][0]["text"] in ("yes", "no")
    with serving([miser, "serve", f"{MODEL}={whole}", "--draft", short], tmp_path) as server:
        for prompt in ([1, 259], PROMPTS[0]):
            guessed, plain = (ask(server, prompt, logit_bias={"259": 1}, speculate=each) for each in (True, False))
            assert said(guessed) == said(plain)


def test_suppressed_tokens_are_never_sampled(miser, tmp_path):
    folder = language_model(tmp_path / "model")
    edit_json(folder / "generation_config.json", suppress_tokens=[*range(64), *range(65, 257), 258, 259, 9999])
    with serving([miser, "serve", f"{MODEL}={folder}"], tmp_path) as server:
        assert ask(server, [1])["choices"][0]["text"] == "a" * REPLY
