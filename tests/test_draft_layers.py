"""Drafts from Qwen3.5's MTP layer and from Gemma 4's assistants match their references, and never change a reply."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import draft_layers as layers
import numpy as np
import pytest
import torch
from draft_layers import layer_replies
from families import FAMILIES
from generated_models import edit_json, randomize
from gguf_export import export_gguf
from running_server import COMPLETIONS, MODEL, serving
from safetensors.torch import load_file, save_file
from small_language_models import ROWS, byte_tokenizer, language_model
from test_cuda import refusal
from test_families import llama_cpp_logits
from test_family_serving import PROMPTS, ask, cached, said
from test_models import F16_CACHE_ERROR, worst_row_error
from test_shrunk_files import keys_of, shapes_of, shrunk
from transformers import AutoModelForCausalLM
from vocabularies import write_folder

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "rms_norm_eps": 0.03,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 68, "centroid_intermediate_top_k": 32}
# The model's family, and the settings of its assistant.
KINDS = {
    "mtp": ("qwen3.5", None),
    "mtp-moe": ("qwen3.5-moe", None),
    "assistant": ("gemma4", {}),
    "assistant-clusters": ("gemma4-layer-inputs", CLUSTERS),
    "assistant-unified": ("gemma4-unified", CLUSTERS | {"num_centroids": 8, "centroid_intermediate_top_k": 3}),
}


@dataclass
class Pair:
    folder: Path
    model: Any
    drafter: Any
    assistant: Path | None

    def options(self):
        return {"model": self.folder} | ({"assistant": self.assistant} if self.assistant else {"mtp": True})

    def flags(self):
        return [f"{MODEL}={self.folder}", "--ctx=400", *(["--draft", self.assistant] if self.assistant else [])]

    def as_gguf(self, scratch):
        if self.assistant:
            return self.options() | {"assistant": layers.export_assistant(self.drafter, scratch / "assistant.gguf")}
        config = self.model.config
        folder = shutil.copytree(self.folder, scratch / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
        name = "qwen35moe" if "moe" in config.model_type else "qwen35"
        keys = {f"{name}.{key}": value for key, value in layers.mtp_keys(config).items()}
        tensors = {name: values.numpy() for name, values in layers.mtp_tensors(config, self.drafter)}
        return {"model": export_gguf(folder, scratch / "mtp.gguf", metadata=keys, extra_tensors=tensors), "mtp": True}


def save_assistant(config, folder, sizes=None, **settings):
    assistant = layers.assistant_for(config, SIZES | (sizes or {}), **settings)
    randomize(assistant)
    if assistant.masked_embedding:
        assistant.masked_embedding.token_ordering[:] = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
    assistant.save_pretrained(folder)
    write_folder(folder, byte_tokenizer())
    return assistant


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def make(kind):
        family, settings = KINDS[kind]
        root = tmp_path_factory.mktemp(kind)
        # A token takes all experts, so that rounding cannot choose others than the reference does.
        changes = {"vocab_size_per_layer_input": ROWS, "num_experts_per_tok": 8}
        folder = language_model(root / "model", **{key: changes.get(key, v) for key, v in FAMILIES[family].items()})
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        if settings is None:
            return Pair(folder, model, layers.add_mtp_layer(folder), None)
        return Pair(folder, model, save_assistant(model.config, root / "assistant", **settings), root / "assistant")

    return make


def plain_replies(build_dir, jobs, model, **options):
    alone = [job | {"after_steps": 1000 * i, "speculate": False} for i, job in enumerate(jobs)]
    return layer_replies(build_dir, alone, model=model, **options)["replies"]


def with_guesses(jobs, replies, wrong_every):
    def guesses(tokens):
        return [(token + 1) % ROWS if (at + 1) % wrong_every == 0 else token for at, token in enumerate(tokens)]

    return [job | {"guesses": guesses(reply["tokens"])} for job, reply in zip(jobs, replies, strict=True)]


def bits(replies):
    return [(reply["tokens"], reply["logprobs"]) for reply in replies]


def drafted_logits(build_dir, scratch, **options):
    """Of two sequences, with prompts in chunks and drafts that are partly right, across the ends of pages."""
    jobs = [{"prompt": PROMPTS[0][:57], "max_tokens": 14}, {"prompt": PROMPTS[1][50:], "max_tokens": 14}]
    options = {"quant": "none", "backend": "reference"} | options
    plain = plain_replies(build_dir, jobs, options["model"], quant=options["quant"], backend=options["backend"])
    result = layer_replies(build_dir, with_guesses(jobs, plain, 4), logits=scratch / "logits", **options)
    texts = [job["prompt"] + reply["tokens"] for job, reply in zip(jobs, plain, strict=True)]
    drafted = result["drafted"]
    assert max(len(each["tokens"]) - each["computed"] for each in drafted) >= 3
    return texts, drafted, np.fromfile(scratch / "logits", np.float32).reshape(len(drafted), -1)


@torch.no_grad()
def reference_logits(pair, texts, drafted):
    more = {"return_shared_kv_states": True} if pair.assistant else {}
    outputs = {text[0]: pair.model.model(torch.tensor([text]), use_cache=False, **more) for text in texts}
    assert len(outputs) == len(texts)
    reference = layers.assistant_logits if pair.assistant else layers.mtp_logits
    rows = [reference(pair.model, pair.drafter, outputs[each["tokens"][0]], **each) for each in drafted]
    return torch.stack(rows).numpy()


@pytest.mark.parametrize(
    ("kind", "form"), [(kind, "folder") for kind in KINDS] + [(k, "gguf") for k in list(KINDS)[:4]]
)
def test_the_drafts_logits_match_the_reference(build_dir, pair, tmp_path, kind, form):
    both = pair(kind)
    options = both.options() if form == "folder" else both.as_gguf(tmp_path)
    for backend in ("reference", "auto")[form == "gguf" :]:
        texts, drafted, found = drafted_logits(build_dir, tmp_path, backend=backend, **options)
        expected = reference_logits(both, texts, drafted)
        if (settings := KINDS[kind][1]) and settings["use_ordered_embeddings"]:
            # transformers gives the other clusters' tokens the lowest logit less 1, and miser rules them out.
            scored = expected > expected.min(-1, keepdims=True)
            assert ((found > -1e29) == scored).all()
            found, expected = found * scored, expected * scored
        assert worst_row_error(found, expected) < F16_CACHE_ERROR, backend


@pytest.mark.parametrize("kind", list(KINDS)[:4])
def test_a_reply_is_the_same_chunked_cached_and_preempted(build_dir, pair, kind):
    jobs = [{"prompt": prompt, "max_tokens": 200} for prompt in PROMPTS]
    plain = plain_replies(build_dir, jobs, pair(kind).folder, step_tokens=200)
    roles = [{"flex": True}, {"flex": True}, {"after_steps": 25}]
    mixed = [job | role for job, role in zip(with_guesses(jobs, plain, 7), roles, strict=True)]
    for cache in (False, True):
        result = layer_replies(build_dir, [job | {"cache": cache} for job in mixed], **pair(kind).options())
        replies = result["replies"]
        assert bits(replies) == bits(plain)
        assert result["preemptions"] > 0 and (replies[2]["cached"] > 0) == cache
        assert all(reply["drafts"] > reply["accepted"] > 100 for reply in replies)
        assert result["allocating_rounds"] == 0


@pytest.mark.parametrize(
    ("wrong_every", "round_microseconds", "least", "most"),
    [(7, 2000, 2, 5), (1, 2000, 0.98, 1), (1, 8000, 0.97, 1), (7, 25000, 0.98, 1.01)],
    ids=["good", "useless", "useless and slow", "slower than the model"],
)
def test_layers_draft_only_where_that_pays(build_dir, pair, wrong_every, round_microseconds, least, most):
    jobs = [{"prompt": PROMPTS[0][:40], "max_tokens": 350}]
    plain = plain_replies(build_dir, jobs, pair("mtp").folder)
    guessed = with_guesses(jobs, plain, wrong_every)
    result = layer_replies(build_dir, guessed, round_microseconds=round_microseconds, **pair("mtp").options())
    assert least < plain[0]["last_token"] / result["replies"][0]["last_token"] < most
    assert result["rounds"] > 0  # it keeps trying


def test_good_layers_go_on_after_a_few_misses(build_dir, pair):
    job = {"prompt": PROMPTS[0][:40], "max_tokens": 100}
    tokens = plain_replies(build_dir, [job], pair("mtp").folder)[0]["tokens"]
    job["guesses"] = [token ^ 1 for token in tokens[:4]] + tokens[4:]
    assert (
        layer_replies(build_dir, [job], round_microseconds=8000, **pair("mtp").options())["replies"][0]["accepted"] > 45
    )


@pytest.mark.parametrize("kind", list(KINDS)[:4])
def test_a_served_reply_is_the_same_batched_cached_and_with_a_grammar(miser, pair, tmp_path, kind):
    # Among a few tokens that are about equally likely, the same seed often makes even random layers guess right.
    few = {"logit_bias": dict.fromkeys(map(str, range(64, 68)), 50), "temperature": 2}
    grammar = few | {"structured_outputs": {"regex": "([a-d]{3,9} ){8}"}, "ignore_eos": False}
    asked = [(PROMPTS[0], grammar), (PROMPTS[1], few), (PROMPTS[2], {})]
    with serving([miser, "serve", *pair(kind).flags()[:2], "--no-speculate"], tmp_path) as server:
        plain = [said(ask(server, prompt, cache_prompt=False, **fields)) for prompt, fields in asked]
    with serving([miser, "serve", *pair(kind).flags(), "--step-tokens=48"], tmp_path) as server:
        assert server.await_log("it drafts with (its MTP layer|the assistant)")
        assert [said(ask(server, prompt, **fields)) for prompt, fields in asked] == plain
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda each: ask(server, each[0], **each[1]), asked))
    assert [said(reply) for reply in replies] == plain
    assert min(map(cached, replies)) >= 128


def changed_copy(folder, scratch, change):
    copy = shutil.copytree(folder, scratch / "copy")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    return copy


def test_a_damaged_mtp_layer_is_named_and_no_speculate_does_not_load_it(miser, pair, tmp_path):
    folder = changed_copy(pair("mtp").folder, tmp_path / "a", lambda all: all["mtp.fc.weight"].fill_(torch.nan))
    assert "--no-speculate leaves them out" in refusal(miser, "serve", folder, "--quant=none", status=1)
    with serving([miser, "serve", f"{MODEL}={folder}", "--quant=none", "--no-speculate"], tmp_path) as server:
        assert server.send(COMPLETIONS, {"prompt": "Hi", "max_tokens": 3}).status == 200
    folder = changed_copy(pair("mtp").folder, tmp_path / "b", lambda all: all.pop("mtp.norm.weight"))
    with serving([miser, "serve", f"{MODEL}={folder}"], tmp_path) as server:
        assert server.await_log("its MTP layer is left out: (.*)") == "tensor mtp.norm.weight is missing"


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ({}, {"backbone_hidden_size": 64}, "it takes hidden states of 64 values, and the model's have 96"),
        ({"vocab_size": 288}, {}, "it has 288 tokens, and the model 272"),
        ({"head_dim": 16}, {}, "its sliding layers read 2 KV heads of 16, and the model's have 2 of 32"),
        (
            {"num_global_key_value_heads": 2},
            {},
            "its global layers read 2 KV heads of 64, and the model's have 1 of 64",
        ),
        ({"sliding_window": 64}, {}, "its sliding window is 64 tokens, and the model's 40"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(miser, pair, tmp_path, sizes, settings, message):
    save_assistant(pair("assistant").model.config, tmp_path, sizes, **settings)
    said = refusal(miser, "serve", pair("assistant").folder, "--draft", tmp_path, status=2)
    assert said.endswith(f"does not fit the model: {message}")


def test_an_assistant_is_refused_alone_with_another_family_and_on_cuda(miser, build_dir, pair, tmp_path):
    both = pair("assistant")
    assert "name it as --draft" in refusal(miser, "serve", both.assistant, status=2)
    output = ["--quant=q8_0", "-o", tmp_path / "out.gguf"]
    assert "name it as --draft" in refusal(miser, "shrink", both.assistant, *output, status=2)
    assert "it is for Gemma 4" in refusal(miser, "serve", pair("mtp").folder, "--draft", both.assistant, status=2)
    on_cuda = refusal(build_dir / "miser_on_shim", "serve", *both.flags(), "--device=cuda", status=1)
    assert "no attention for assistant models" in on_cuda


def test_clusters_that_are_not_of_the_vocabulary_are_refused(miser, pair, tmp_path):
    both = pair("assistant-clusters")
    copy = changed_copy(both.assistant, tmp_path, lambda all: all["masked_embedding.token_ordering"].add_(1))
    assert "must hold tokens from 0 to 271" in refusal(miser, "serve", both.folder, "--draft", copy, status=1)
    edit_json(copy / "config.json", num_centroids=34)
    assert "the config makes it 34 x 64" in refusal(miser, "serve", both.folder, "--draft", copy, status=1)


@pytest.mark.parametrize("kind", ["mtp", "mtp-moe"])
def test_shrink_keeps_the_mtp_layer(miser, build_dir, pair, tmp_path, kind):
    both = pair(kind)
    path = shrunk(miser, both.folder, tmp_path)
    usual = both.as_gguf(tmp_path)["model"]
    assert {name for name in shapes_of(path) if name.startswith("blk.4.nextn.")} == {
        f"blk.4.{name}" for name in layers.MTP_NAMES.values()
    }
    counts = [key for key in keys_of(usual) if key.endswith(("block_count", "nextn_predict_layers"))]
    assert [keys_of(path)[key] for key in counts] == [5, 1]
    assert np.isfinite(llama_cpp_logits(path, [1, 2, 3], tmp_path)).all()

    def squared_error(model):
        texts, drafted, found = drafted_logits(build_dir, tmp_path, model=model, mtp=True, backend="auto", quant="q8_0")
        return np.square(found - reference_logits(both, texts, drafted)).mean()

    assert squared_error(path) < 2 * squared_error(both.folder)  # as in test_shrunk_files.py
    (tmp_path / "again").mkdir()
    assert shapes_of(shrunk(miser, path, tmp_path / "again")) == shapes_of(path)
