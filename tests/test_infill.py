"""Fill-in-the-middle, on a generated model whose every token depends on the whole prompt."""

import pytest
import torch
from running_server import COMPLETIONS, serving
from small_language_models import byte_tokenizer, language_model
from transformers import AutoModelForCausalLM

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
GAP = "<|fim_prefix|>def add(a<|fim_suffix|>):\n  pass<|fim_middle|>"


@pytest.fixture(scope="module")
def tokenizer():
    made = byte_tokenizer()
    made.add_special_tokens(MARKERS)
    return made


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("coder"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def server(miser, model):
    with serving([miser, "serve", model, "--quant=none"], model) as running:
        yield running


def next_logprob(model, tokenizer, prompt):
    ids = torch.tensor([tokenizer.encode(prompt).ids])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model)(ids).logits[0, -1, : tokenizer.get_vocab_size()]
    return pytest.approx(logits.log_softmax(-1).max().item(), abs=0.01), ids.shape[1]


def test_a_suffix_is_framed_as_the_model_was_trained(server, model, tokenizer):
    body = {"prompt": "def add(a", "suffix": "):\n  pass", "temperature": 0, "logprobs": 0, "max_tokens": 1}
    reply = server.send(COMPLETIONS, body).json
    got = reply["choices"][0]["logprobs"]["token_logprobs"][0], reply["usage"]["prompt_tokens"]
    assert got == next_logprob(model, tokenizer, GAP)


def infill(server, **fields):
    body = {"input_prefix": "def add(", "prompt": "a", "input_suffix": "):\n  pass", "temperature": 0, "n_predict": 1}
    reply = server.send("/infill", body | fields)
    assert reply.status == 200, reply.text
    return reply.json


def test_other_files_come_first_and_the_oldest_give_way(server, model, tokenizer):
    files = [{"filename": "old.py", "text": "y" * 500}, {"filename": "new.py", "text": "x = 1\n"}]
    reply = infill(server, input_extra=files, n_probs=1)
    prompt = f"<|repo_name|>myproject\n<|file_sep|>new.py\nx = 1\n<|file_sep|>filename\n{GAP}"
    got = reply["completion_probabilities"][0]["logprob"], reply["tokens_evaluated"]
    assert got == next_logprob(model, tokenizer, prompt)
    assert "input_extra" in reply["warnings"][0]


def test_a_marker_in_the_code_stays_text_and_one_in_the_reply_ends_it(server, tokenizer):
    typed = infill(server, prompt="<|fim_middle|>")["tokens_evaluated"]
    assert typed == infill(server, prompt="")["tokens_evaluated"] + len("<|fim_middle|>")
    reply = infill(server, n_predict=9, logit_bias=[[tokenizer.token_to_id("<|file_sep|>"), 100]])
    assert (reply["content"], reply["stop_type"]) == ("", "eos")


def test_an_editor_can_fill_the_cache_and_choose_what_it_is_told(server):
    fields = {"input_prefix": "z" * 100, "response_fields": ["content", "timings/cache_n", "no/such"]}
    assert infill(server, n_predict=0, **fields)["content"] == ""
    assert infill(server, n_predict=0, **fields) == {"content": "", "timings/cache_n": 133}
