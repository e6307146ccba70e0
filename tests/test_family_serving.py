"""Models of every family say the same, to the bit, whether batched, cached, preempted or speculated."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from families import FAMILIES
from generated_models import edit_json
from running_server import CHAT, COMPLETIONS, MODEL, chat_body, serving
from small_language_models import ROWS, language_model
from test_models import VARIANTS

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
def test_a_served_reply_is_the_same_batched_and_cached(serve, name):
    with serve(name, "--step-tokens=48") as server, ThreadPoolExecutor(3) as pool:
        alone = [said(ask(server, prompt, cache_prompt=False, speculate=False)) for prompt in PROMPTS]
        for _ in range(2):
            replies = list(pool.map(lambda prompt: ask(server, prompt), PROMPTS))
            assert [said(reply) for reply in replies] == alone
        # The prompt's last page has no snapshot, or has left the window before the reply ended.
        assert [cached(reply) for reply in replies] == [128 if name.startswith(("qwen3.5", "gemma")) else 139] * 3


def schedule(build_dir, folder, jobs, *draft):
    command = [build_dir / "schedule_replies", folder, *draft]
    result = json.loads(subprocess.check_output(command, input=json.dumps(jobs).encode()))
    return result["preemptions"], result["replies"]


def bits(replies):
    return [(reply["tokens"], reply["logprobs"]) for reply in replies]


@pytest.mark.parametrize("name", ["llama", "mistral-window", "qwen2", "qwen3", *FAMILIES])
def test_a_reply_is_the_same_preempted_and_speculated(build_dir, tmp_path, name):
    folder = language_model(tmp_path, **(VARIANTS | FAMILIES)[name] | {"vocab_size_per_layer_input": ROWS})
    scheduled = partial(schedule, build_dir, folder)
    jobs = [{"prompt": prompt, "max_tokens": 200} for prompt in PROMPTS]
    _, alone = scheduled([job | {"after_steps": 1000 * i} for i, job in enumerate(jobs)])
    guesses = [[0 if at % 12 == 11 else token for at, token in enumerate(reply["tokens"])] for reply in alone]
    roles = [{"flex": True}, {"flex": True}, {"after_steps": 25}]
    mixed = [job | role | {"prediction": guess} for job, role, guess in zip(jobs, roles, guesses, strict=True)]
    for cache, draft in ((False, []), (True, []), (True, [folder])):
        preemptions, replies = scheduled([job | {"cache": cache} for job in mixed], *draft)
        assert bits(replies) == bits(alone)
        assert preemptions > 0 and (replies[2]["cached"] > 0) == cache
        assert all(reply["accepted"] > 0 for reply in replies)
        assert draft or all(reply["drafts"] > reply["accepted"] for reply in replies)


@pytest.mark.parametrize("name", ["llama", "mistral-window", "qwen3.5"])
def test_a_reply_is_the_same_drafted_from_excerpts_and_with_a_shortlist(build_dir, tmp_path, name):
    """The prompts do not fit the draft model's context. At temperature 0 it has a shortlist."""
    folder = language_model(tmp_path, **(VARIANTS | FAMILIES)[name])
    jobs = [
        {"prompt": PREFIX + PREFIX[::-1] + prompt[20:], "max_tokens": 70, "temperature": temperature, "cache": True}
        for prompt, temperature in zip(PROMPTS, (0, 0, 0.5), strict=True)
    ]
    _, plain = schedule(build_dir, folder, jobs)
    speculated = [job | {"prediction": []} for job in jobs]
    _, looked_up = schedule(build_dir, folder, speculated)
    _, drafted = schedule(build_dir, folder, speculated, folder, "300")
    assert bits(drafted) == bits(plain)
    assert sum(reply["accepted"] for reply in drafted) > sum(reply["accepted"] for reply in looked_up)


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


@pytest.mark.parametrize(("flags", "kind"), [([], "q4_0"), (["--draft-quant=q8_0"], "q8_0")])
def test_a_draft_model_has_a_type_of_its_own(miser, tmp_path, flags, kind):
    model, draft = (language_model(tmp_path / name) for name in ("model", "draft"))
    with serving([miser, "serve", f"{MODEL}={model}", "--quant=none", "--draft", draft, *flags], tmp_path) as server:
        assert server.await_log(r"loaded \S*draft in [^:]*: (\w+)") == kind
        assert server.await_log(rf"loaded {MODEL} in [^:]*: (\w+)") in ("f32", "bf16")
        assert said(ask(server, PROMPTS[0])) == said(ask(server, PROMPTS[0], speculate=False))


def test_suppressed_tokens_are_never_sampled(miser, tmp_path):
    folder = language_model(tmp_path / "model")
    edit_json(folder / "generation_config.json", suppress_tokens=[*range(64), *range(65, 257), 258, 259, 9999])
    with serving([miser, "serve", f"{MODEL}={folder}"], tmp_path) as server:
        assert ask(server, [1])["choices"][0]["text"] == "a" * REPLY
