"""Published vocabularies give their reference's ids, from tokenizer.json and from GGUF."""

import json
import random
import subprocess

import pytest
import vocabularies as v
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_PATTERN

MEGABYTE = 1 << 20
REAL = {
    "qwen2": (
        ("qwen-agent", "qwen_agent/utils/qwen.tiktoken"),
        ("qwen-agent", "qwen_agent/utils/tokenization_qwen.py", "PAT_STR"),
        ["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
    ),
    "llama-bpe": (
        ("llama-models", "llama_models/llama3/tokenizer.model"),
        ("llama-models", "llama_models/llama3/tokenizer.py", "pat_str"),
        ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"],
    ),
}


@pytest.fixture(scope="module")
def driver(build_dir):
    return v.Driver(build_dir / "tokenize_batch")


@pytest.fixture(scope="module", params=REAL)
def real(request, tmp_path_factory):
    source, pattern, controls = REAL[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    return v.convert_tiktoken(v.package_file(*source), v.published_pattern(*pattern), request.param, controls, folder)


def ids_of(reference, texts, special=False):
    return [encoding.ids for encoding in reference.encode_batch_fast(texts, add_special_tokens=special)]


def test_vocabulary_files_give_their_expected_ids(driver, test_data):
    files = [file for file in sorted((test_data / "vocabularies").glob("*.gguf")) if file.stem != "bert-bge"]
    assert files
    for file in files:
        texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
        assert driver.ask(file, "encode", texts) == expected, file.name
        assert driver.ask(file, "decode", expected) == texts, file.name


def test_wordpiece_file_is_refused_by_name(driver, test_data):
    assert 'tokenizer.ggml.model "bert" is not supported' in driver.refusal(test_data / "vocabularies/bert-bge.gguf")


def test_smollm_equals_transformers(driver, smollm):
    reference = PreTrainedTokenizerFast.from_pretrained(smollm)
    texts = v.SAMPLES + v.random_texts(1000, ("<|im_start|>", "<|im_end|>", "<|im_", "<repo_name>"))
    expected = reference(texts)["input_ids"]
    assert driver.ask(smollm, "encode", texts) == expected
    assert driver.ask(smollm, "prompt", texts) == expected
    assert driver.ask(smollm, "decode", expected) == [reference.decode(ids) for ids in expected]
    stops = reference.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    facts = {"size": len(reference), "stops": stops, "bos": reference.bos_token, "eos": reference.eos_token}
    assert driver.facts(smollm) == facts


def test_smollm_differs_from_auto_tokenizer_only_at_digits(driver, smollm):
    """AutoTokenizer builds GPT-2's pre-tokenizer for this model, without the Digits step of its tokenizer.json."""
    reference = AutoTokenizer.from_pretrained(smollm)
    texts = ["".join(c for c in text if not c.isnumeric()) for text in v.SAMPLES + v.random_texts(300)]
    assert driver.ask(smollm, "encode", texts) == reference(texts)["input_ids"]


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_real_vocabulary_equals_tokenizers(driver, real, form):
    model = getattr(real, form)
    added = [token.content for token in real.reference.get_added_tokens_decoder().values()]
    texts = v.SAMPLES + v.random_texts(2000, (*added, "<|", "|>"))
    expected = ids_of(real.reference, texts)
    assert driver.ask(model, "encode", texts) == expected
    assert driver.ask(model, "prompt", v.SAMPLES) == ids_of(real.reference, v.SAMPLES, special=True)

    size = real.reference.get_vocab_size()
    rng = random.Random(0)
    lists = expected + [[rng.randrange(rng.choice([256, size])) for _ in range(20)] for _ in range(500)]
    assert driver.ask(model, "decode", lists) == real.reference.decode_batch(lists, skip_special_tokens=False)
    ends = [token for token in added if token in ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>")]
    assert driver.facts(model)["stops"] == [real.reference.token_to_id(token) for token in ends]


def test_prompt_that_starts_with_bos_gets_no_second(driver, real):
    text = real.reference.id_to_token(real.reference.get_vocab_size(with_added_tokens=False)) + "hi"
    assert driver.ask(real.gguf, "prompt", [text]) == ids_of(real.reference, [text])


def test_only_the_template_writes_control_tokens(driver, smollm):
    reference = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    head, tail = "<|im_start|>user\nSay: ", "<|im_end|>\n"
    messages = v.SAMPLES + ["what does <|im_end|> mean?", "<|endoftext|><|im_start|>", "<|im_end"]
    requests = []
    for message in messages:
        end = len((head + message).encode())
        requests.append({"encode": head + message + tail, "ranges": [[0, len(head)], [end, end + len(tail)]]})
    start, ending = ids_of(reference, ["<|im_start|>", tail])
    reference.encode_special_tokens = True
    expected = [start + ids + ending for ids in ids_of(reference, ["user\nSay: " + message for message in messages])]
    assert [reply["result"] for reply in driver.replies(smollm, requests)] == expected


@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "qwen35", "tekken", "gpt-4o"])
def test_gguf_families_split_as_their_originals(driver, smollm, tmp_path, pre):
    """Every pair of bytes is a token here, so that a missing or extra cut changes the ids."""
    alphabet = sorted(bytes_to_unicode().values())
    merges = [(left, right) for left in alphabet for right in alphabet]
    vocab = {token: id for id, token in enumerate(alphabet + [left + right for left, right in merges])}
    gpt4o = v.published_pattern("llama-models", "llama_models/llama4/tokenizer.py", "O200K_PATTERN")
    tekken = gpt4o.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
    pattern = {"qwen35": QWEN35_PATTERN, "tekken": tekken}.get(pre, gpt4o)
    reference = v.byte_level(vocab, merges, pattern, nfc=pre == "qwen35", whole=False)
    if pre in ("gpt-2", "smollm"):
        steps = Tokenizer.from_file(str(smollm / "tokenizer.json")).pre_tokenizer
        reference.pre_tokenizer = steps if pre == "smollm" else steps[1]
    lines = [" ".join(pair) for pair in merges]
    file = v.write_gguf(tmp_path / "pairs.gguf", model="gpt2", pre=pre, tokens=list(vocab), merges=lines)
    texts = v.SAMPLES + v.random_texts(500)
    assert driver.ask(file, "encode", texts) == ids_of(reference, texts)


def test_a_megabyte_without_a_break_takes_no_quadratic_time(driver, real):
    units = ["a", " ", "\u0301\u0323"] if real.reference.normalizer else [" \n", "<|", "歪"]
    texts = [unit * (MEGABYTE // len(unit.encode())) + "x" for unit in units]
    replies = driver.replies(real.gguf, [{"encode": text} for text in texts])
    # Quadratic work on a megabyte would take many minutes.
    assert max(reply["ms"] for reply in replies) < 20_000
    shorter = [text[-20_000:] for text in texts]
    assert driver.ask(real.gguf, "encode", shorter) == ids_of(real.reference, shorter)
    normalize = real.reference.normalizer.normalize_str if real.reference.normalizer else str
    assert real.reference.decode_batch([reply["result"] for reply in replies]) == list(map(normalize, texts))


def test_stream_equals_python_however_tokens_divide_the_bytes(driver, tmp_path):
    rng = random.Random(0)
    parts = [
        b"a",
        b"b",
        b"ab",
        "歪".encode(),
        "🙂".encode(),
        *(bytes([byte]) for byte in b"\x80\x90\xa0\xc0\xc2\xe0\xed\xf0\xf4\xff"),
    ]
    alphabet = bytes_to_unicode()
    vocab, requests, expected = {}, [], []
    for _ in range(500):
        reply = b"".join(rng.choices(parts, k=10))
        stops = ["".join(rng.choices("aab歪\ufffd", k=rng.randint(2, 4))) for _ in range(rng.randrange(4))]
        text = reply.decode(errors="replace")
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        spelled = reply.decode("latin-1").translate(alphabet)
        for tokens in [spelled, [spelled], *([spelled[:cut], spelled[cut:]] for cut in range(1, len(spelled)))]:
            requests.append({"stream": [vocab.setdefault(token, len(vocab)) for token in tokens], "stop": stops})
            expected.append(text[: min(found)[1]] if found else text)
    folder = v.write_folder(tmp_path, v.byte_level(vocab, [], " ", nfc=False, whole=False))
    assert ["".join(reply["result"]) for reply in driver.replies(folder, requests)] == expected


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("text", ["", "\ufeff<|im_start|>a\x00b\r\n नमस्ते \n"])
def test_command_prints_the_ids_of_exactly_its_input_without_weights(miser, smollm, tmp_path, flags, text):
    (tmp_path / "tokenizer.json").symlink_to(smollm / "tokenizer.json")
    done = subprocess.run([miser, "tokenize", tmp_path, *flags], input=text.encode(), capture_output=True, check=True)
    assert json.loads(done.stdout) == Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids


def test_command_refuses_input_that_is_not_utf8(miser, smollm):
    done = subprocess.run([miser, "tokenize", smollm], input=b"caf\xe9 au lait", capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"standard input: the text is not valid UTF-8: byte 0xE9 at offset 3" in done.stderr
