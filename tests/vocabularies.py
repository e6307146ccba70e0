"""Tokenizer files and texts for the tests, and the driver that puts questions to miser's tokenizer."""

import base64
import json
import random
import re
import subprocess
import sys
import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

SAMPLES = [
    "",
    " ",
    "Hello world",
    " Hello  world \n",
    "I'm sure they'LL say it's 12345.678 kg, or ½ of 1,000,000²; we'ſ and DON'T camelCaseHTTPServer.",
    "Steps:\n\n1. Mix  2 eggs\r\n\r\n\t3.   Wait…\u00a0\u2028\u3000\x85 \x1c\x0b end  ",
    "भारत एक विशाल देश है। क़िला, ज़िंदगी और \u0958\u095b में १२३ लोग रहते हैं।",
    'def f(x):\n    if x != {"a": [1, 2]}:\n\t\treturn x  # é\n\n\n#include <a/b.h>\n//\n/* */ a->b<<=0x1F;\n',
    "🙂👍🏽 👨‍👩‍👧‍👦🇮🇳 ❤️ 1️⃣ 歪 日本語のテキスト 한국어 Привет مرحبا ΟΔΟΣ İı",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \ufb01 \u1100\u1161\u11a8 \uac00\u11a7 \ufdfa \u0344 ＡＢ①",
    "a\u180eb \u180e\u180e c\u180e\n \u180e",
    "\ufeffa\x00b\x04\x7f\ufffd\U0010ffff ▁ ▁▁a▁ <0x41>",
]


@cache
def stable_characters() -> list[str]:
    """Characters whose properties no Unicode version in use disputes: those of Unicode 3.2 that kept their category."""
    characters = (chr(code) for code in range(sys.maxunicode // 8))
    old = unicodedata.ucd_3_2_0
    return [c for c in characters if old.category(c) == unicodedata.category(c) not in ("Cn", "Cs", "Co")]


def random_texts(count: int, extra: tuple[str, ...] = ()) -> list[str]:
    """Seeded mixtures of all scripts, white space, marks, parts of the samples, and `extra`."""
    rng = random.Random(count)
    everything = stable_characters()
    small_scripts = [c for c in everything if c < "\u3400" or "\uf900" < c < "\U00020000"]
    marks = [c for c in small_scripts if unicodedata.combining(c)]
    words = re.findall(r"\w+|.", "".join(SAMPLES), flags=re.DOTALL)
    pools = [everything, small_scripts, marks, list("    \t\r\n"), words, words, list(extra) or words]
    return ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 40))) for _ in range(count)]


@dataclass
class Driver:
    program: Path

    def run(self, model: Path, requests: list[dict[str, Any]]) -> subprocess.CompletedProcess[bytes]:
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        return subprocess.run([self.program, model], input=lines.encode(), capture_output=True, timeout=120)

    def replies(self, model: Path, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        done = self.run(model, requests)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def ask(self, model: Path, verb: str, inputs: list[Any]) -> list[Any]:
        return [reply.get("result", reply) for reply in self.replies(model, [{verb: value} for value in inputs])]

    def facts(self, model: Path) -> Any:
        return self.replies(model, [{}])[0]["result"]

    def refusal(self, model: Path) -> str:
        done = self.run(model, [])
        assert done.returncode == 1 and done.stderr.count(b"\n") == 1, done
        return done.stderr.decode()


def write_gguf(path: Path, **fields: Any) -> Path:
    """A file with just these tokenizer.ggml keys; None leaves one out."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def write_folder(folder: Path, tokenizer: Tokenizer, **config: Any) -> Path:
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def package_file(package: str, path: str) -> Path:
    return Path(str(distribution(package).locate_file(path)))


def published_pattern(package: str, path: str, variable: str) -> str:
    """The pattern that a package's own tokenizer assigns to `variable`."""
    found = re.search(variable + r' = r("""|")(.*)\1', package_file(package, path).read_text())
    assert found
    return str(found[2])


def byte_level(vocab: dict[str, int], merges: list[tuple[str, str]], pattern: str, nfc: bool, whole: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=whole))
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def all_merges(vocab: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to cut a token in two others, in the order of transformers' converters."""
    pairs = [(t[:i], t[i:]) for t in vocab for i in range(1, len(t)) if t[:i] in vocab and t[i:] in vocab]
    return sorted(pairs, key=lambda pair: (vocab[pair[0] + pair[1]], vocab[pair[0]], vocab[pair[1]]))


@dataclass
class RealVocabulary:
    """A tiktoken file as its makers publish it on the hub, and as a GGUF file."""

    reference: Tokenizer
    folder: Path
    gguf: Path


def convert_tiktoken(source: Path, pattern: str, pre: str, controls: list[str], folder: Path) -> RealVocabulary:
    """`controls` are BOS, EOS and others. Llama 3 adds its BOS and ignores merges; Qwen normalises."""
    alphabet = bytes_to_unicode()
    rows = (line.split() for line in source.read_bytes().splitlines())
    vocab = {base64.b64decode(token).decode("latin-1").translate(alphabet): int(rank) for token, rank in rows}
    merges = all_merges(vocab)
    llama = pre == "llama-bpe"
    tokenizer = byte_level(vocab, merges, pattern, nfc=not llama, whole=llama)
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens([AddedToken("<tool_call>", normalized=False)])
    if llama:
        template = processors.TemplateProcessing(f"{controls[0]} $A", special_tokens=[(controls[0], len(vocab))])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    file = write_gguf(
        folder / "vocabulary.gguf",
        model="gpt2",
        pre=pre,
        tokens=[*vocab, *controls, "<tool_call>"],
        token_type=[1] * len(vocab) + [3] * len(controls) + [4],
        merges=[" ".join(pair) for pair in merges],
        bos_token_id=len(vocab),
        eos_token_id=len(vocab) + 1,
    )
    return RealVocabulary(tokenizer, write_folder(folder, tokenizer, eos_token=controls[1]), file)
