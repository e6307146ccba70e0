"""Whole models on the CUDA back end. Its kernels run on the host shim; nvcc's build is only linked and started."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import ROOT
from families import FAMILIES
from generated_models import ModelDriver, generate_model, transformers_logits
from gguf_export import export_gguf
from running_server import CHAT, COMPLETIONS, MODEL, chat_body, serving
from small_language_models import language_model
from test_models import TOKENS, VARIANTS, worst_row_error
from transformers import AutoConfig, AutoModel, AutoTokenizer

# A product's inputs are rounded to bf16, each by up to 2^-8 and typically by 0.4 of that. A layer has four products,
# and generated models up to six layers. The worst of 150 rows is allowed three times the typical error of all that.
BF16_ERROR = 3 * 25**0.5 * 0.4 * 2.0**-8

DENSE = {
    name: (VARIANTS | FAMILIES)[name]
    for name in (
        *("llama-biases-f16", "llama-odd-sizes", "mistral-window", "qwen2", "qwen3", "qwen3-yarn-tuned"),
        *("gemma3", "gemma4", "gemma4-layer-inputs", "granite", "phi4-long-rope", "smollm3"),
    )
}
# Through cuBLAS, with only some rows kept; and through graphs and miser's own products, beside other sequences.
ARRANGEMENTS = [{"chunk": 150, "skip": 70}, {"chunk": 11, "others": 1, "shuffle": 1}]


@pytest.fixture
def driver(build_dir, tmp_path):
    return ModelDriver(build_dir, tmp_path)


@pytest.fixture(scope="module")
def on_shim(build_dir):
    return build_dir / "miser_on_shim"


def refusal(*command, status, **environment):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert done.returncode == status, done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_family_matches_transformers(driver, name, tmp_path):
    folder = generate_model(tmp_path / "model", **{"dtype": torch.bfloat16} | DENSE[name])
    expected = transformers_logits(folder, TOKENS)
    for arrangement in ARRANGEMENTS:
        logits = driver.logits(folder, TOKENS, backend="cuda", ctx=512, **arrangement)
        assert worst_row_error(logits, expected[arrangement.get("skip", 0) :]) < BF16_ERROR, arrangement


@pytest.mark.parametrize("quant", ["q8_0", "q4_0", "q4_k", "file"])
def test_quantised_weights_give_what_the_reference_makes_of_them(driver, quant, tmp_path):
    folder = generate_model(tmp_path / "model", "llama", hidden_size=256, intermediate_size=256, num_attention_heads=4)
    checkpoint, quant = (
        (export_gguf(folder, tmp_path / "m.gguf", "Q5_1"), "none") if quant == "file" else (folder, quant)
    )
    expected = driver.logits(checkpoint, TOKENS[:80], quant=quant)
    for chunk in (80, 40):
        logits = driver.logits(checkpoint, TOKENS[:80], quant=quant, backend="cuda", chunk=chunk)
        assert worst_row_error(logits, expected) < BF16_ERROR


def test_a_real_model_reads_a_prompt_and_decodes_as_in_transformers(driver, smollm):
    tokens = AutoTokenizer.from_pretrained(smollm)(
        "The Eiffel Tower was built in 1889 and stands in the city of"
    ).input_ids
    tokens = (tokens * 2)[:21]
    expected = transformers_logits(smollm, tokens)
    logits = driver.logits(smollm, tokens, backend="cuda", chunk=20, ctx=64)
    ours, theirs = (torch.tensor(each).log_softmax(-1) for each in (logits, expected))
    assert (logits.argmax(-1) == expected.argmax(-1)).all()
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 1e-3  # less than 8-bit weights cost


def test_it_serves_with_the_same_scheduler_and_api(on_shim, miser, tmp_path):
    folder = language_model(tmp_path / "model", dtype=torch.bfloat16)
    prefix = np.random.default_rng(0).integers(0, 256, 70).tolist()
    body = {"model": MODEL, "max_tokens": 12, "ignore_eos": True, "temperature": 0, "logprobs": 5}
    flags = [f"{MODEL}={folder}", "--quant=none", "--ctx=200"]
    with serving([on_shim, "serve", *flags, "--device=cuda", "--draft", folder], tmp_path) as server:
        assert "passed" in server.await_log(r"cuda host shim (.*) self-test")
        assert server.await_log(r"bf16 weights, f16 KV, (cuda) host shim")
        server.send(COMPLETIONS, body | {"prompt": prefix})
        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda i: server.send(COMPLETIONS, body | {"prompt": [*prefix, i]}).json, range(3)))
        chosen = server.send(CHAT, chat_body("Well?", temperature=1, structured_outputs={"choice": ["yes", "no"]})).json
    assert chosen["choices"][0]["message"]["content"] in ("yes", "no")
    for i, reply in enumerate(replies):
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 70
        assert reply["usage"]["completion_tokens"] == 12
        expected = torch.tensor(transformers_logits(folder, [*prefix, i])[-1, :260]).log_softmax(-1).max()
        assert reply["choices"][0]["logprobs"]["token_logprobs"][0] == pytest.approx(expected.item(), abs=BF16_ERROR)


def test_kv_memory_is_half_of_what_the_device_has_left(driver, tmp_path):
    folder = generate_model(tmp_path / "model", "llama", torch.bfloat16, max_position_embeddings=1 << 22)
    about = driver.describe(folder, backend="cuda")
    assert 0.45 < about["kv_bytes"] / 2**30 < 0.5  # the shim has 1 GiB
    assert "hold no more" in about["notes"][0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (FAMILIES["qwen3-moe"] | {"dtype": torch.bfloat16}, "has no experts"),
        (FAMILIES["qwen3.5"] | {"dtype": torch.bfloat16}, "has no recurrent layers"),
        (FAMILIES["gemma2"] | {"dtype": torch.bfloat16}, "has no cap on attention scores"),
        ({"family": "llama"}, "has no f32 weights"),
    ],
)
def test_a_model_that_needs_more_is_refused_at_load(driver, settings, cause, tmp_path):
    assert cause in driver.refusal(generate_model(tmp_path / "model", **settings), backend="cuda")


def test_what_cannot_run_on_it_is_refused_and_not_left_to_the_cpu(on_shim, miser, tmp_path):
    folder = language_model(tmp_path / "model")
    serve = [on_shim, "serve", "--device=cuda", "--port=0", folder]
    assert "only --kv f16" in refusal(*serve, "--kv=q8", status=2)
    assert "--isa has no use" in refusal(*serve, "--isa=reference", status=2)
    AutoModel.from_config(AutoConfig.for_model("bert", hidden_size=48, num_hidden_layers=1)).save_pretrained(
        tmp_path / "e"
    )
    assert "only language models" in refusal(*serve, tmp_path / "e", status=2)
    assert "make CUDA=ON" in refusal(miser, *serve[1:], status=2)


def test_a_device_whose_results_are_wrong_does_not_serve(on_shim, tmp_path):
    folder = language_model(tmp_path / "model")
    said = refusal(on_shim, "serve", folder, "--device=cuda", "--port=0", status=1, MISER_SHIM_BROKEN="1")
    assert "failed its self-test: 3 rows times" in said


@pytest.mark.needs_host
def test_the_real_build_links_and_says_that_it_finds_no_gpu(build_dir, tmp_path):
    program = build_dir / "miser_with_cuda"
    if not program.exists():
        pytest.skip("there is no CUDA toolkit")
    assert "finds no GPU" in refusal(program, "bench", tmp_path, "--device=cuda", status=1, CUDA_VISIBLE_DEVICES="")


def test_bench_times_it_against_its_own_ceilings(on_shim, tmp_path):
    folder = language_model(tmp_path / "model")
    flags = ["--device=cuda", "--cases=decode", "--decode-tokens=2", "--rounds=1", "--profile", "--json"]
    [case] = json.loads(subprocess.check_output([on_shim, "bench", folder, *flags]))["cases"]
    assert case["memory_share"] == pytest.approx(case["gb_per_s"] / case["ceilings"]["memory_gb_per_s"])
    assert case["bf16_share"] == pytest.approx(case["gop_per_s"] / case["ceilings"]["bf16_gop_per_s"])
    assert {"gated linear", "attention", "sampling"} < {op["name"] for op in case["ops"]}


def test_the_gpu_script_checks_and_times(build_dir):
    flags = ["--shapes=tiny", "--types=bf16,q4_0", "--cases=decode,prefill-70", "--peer=cpu"]
    command = [
        sys.executable,
        ROOT / "bench/gpu_suite.py",
        "check",
        "time",
        "--program",
        build_dir / "gpu_bench_on_shim",
    ]
    report = subprocess.check_output([*command, *flags], text=True)
    assert "cuda host shim passes" in report
    assert [report.count(f"| {row} |") for row in ("decode", "prefill-70", "transformers, bf16")] == [2, 2, 2]
