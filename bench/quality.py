#!/usr/bin/env python3
"""Prints the mean KL divergence of miser, and of llama.cpp, from transformers' float32 logits.

The text is cut into chunks of 512 tokens, and the second half of each is scored, as llama-perplexity does.
Run it with build/venv/bin/python after `make test`, which builds the driver that gives miser's logits.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNK = 512
FIRST = CHUNK // 2

LogProbs = NDArray[np.float32]  # [chunk, position, token]


def read_text(path: Path) -> str:
    """A text file, or the passages of a SQuAD-style JSON file."""
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix != ".json":
        return text
    return "\n\n".join(part["context"] for article in json.loads(text)["data"] for part in article["paragraphs"])


def cut(reference: str, text: str, chunks: int) -> list[list[int]]:
    tokens = AutoTokenizer.from_pretrained(reference).encode(text, verbose=False)
    if len(tokens) < chunks * CHUNK:
        raise ValueError(f"the text has {len(tokens)} tokens, but {chunks} chunks need {chunks * CHUNK}")
    return [tokens[start : start + CHUNK] for start in range(0, chunks * CHUNK, CHUNK)]


def scored(logits: Any) -> LogProbs:
    """Of the logits from FIRST on."""
    return np.asarray(torch.as_tensor(logits)[: CHUNK - 1 - FIRST].log_softmax(-1))


def from_transformers(reference: str, chunks: list[list[int]]) -> LogProbs:
    model = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    with torch.no_grad():
        return np.stack([scored(model(torch.tensor([c]), logits_to_keep=CHUNK - FIRST).logits[0]) for c in chunks])


def from_miser(driver: Path, checkpoint: str, chunks: list[list[int]], options: list[str]) -> LogProbs:
    rows = []
    with tempfile.NamedTemporaryFile() as out:
        for chunk in chunks:
            arguments = ["backend=auto", "threads=2", f"skip={FIRST}", f"tokens={','.join(map(str, chunk))}", *options]
            subprocess.run([driver, checkpoint, f"out={out.name}", *arguments], check=True, stdout=subprocess.DEVNULL)
            rows.append(scored(np.fromfile(out.name, np.float32).reshape(CHUNK - FIRST, -1)))
    return np.stack(rows)


def from_llama_cpp(folder: Path, gguf: str, text: str, chunks: list[list[int]]) -> LogProbs:
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "text"), Path(scratch, "logits")
        source.write_text(text)
        flags = ["-c", str(CHUNK), "-b", str(CHUNK), "--chunks", str(len(chunks)), "-fa", "on", "--no-escape"]
        command = [str(folder / "llama-perplexity"), "-m", gguf, "-f", str(source), "--save-all-logits", str(saved)]
        subprocess.run(command + flags, check=True, capture_output=True)
        # After a tag and three counts come the tokens, and then for each position a scale, an offset and 16-bit codes.
        _, vocabulary, count = np.fromfile(saved, np.int32, 3, offset=8)
        if np.fromfile(saved, np.int32, count * CHUNK, offset=20).reshape(count, -1).tolist() != chunks:
            raise ValueError("llama.cpp tokenised the text differently")
        rows = np.fromfile(saved, np.uint16, offset=20 + 4 * count * CHUNK).reshape(count, CHUNK - 1 - FIRST, -1)
    head = rows[..., :4].copy().view(np.float32)
    return np.asarray(head[..., :1] * rows[..., 4 : 4 + vocabulary] + head[..., 1:], np.float32)


def mean_kl(expected: LogProbs, found: LogProbs) -> float:
    """llama.cpp saves nothing more than 16 below the best logit, so tokens that unlikely are left out for all."""
    terms = (
        np.where(p > -16, np.exp(p) * (p - q), 0).sum(-1, np.float64) for p, q in zip(expected, found, strict=True)
    )
    return float(np.mean(list(terms)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", help="the model's repository or folder, for transformers")
    parser.add_argument("runs", nargs="+", metavar="PATH[,quant=Q][,kv=K]", help="a folder or a GGUF file, for miser")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="with llama-perplexity; it runs the GGUF files")
    parser.add_argument("--driver", type=Path, default=Path(__file__).parent.parent / "build/release/dump_logits")
    args = parser.parse_args()

    text = read_text(args.text)
    chunks = cut(args.reference, text, args.chunks)
    expected = from_transformers(args.reference, chunks)
    print("| weights | miser | llama.cpp | ratio |\n| --- | --: | --: | --: |")
    for run in args.runs:
        checkpoint, *options = run.split(",")
        ours = mean_kl(expected, from_miser(args.driver, checkpoint, chunks, options))
        peer = " | "
        if args.llama_cpp and run.endswith(".gguf"):
            theirs = mean_kl(expected, from_llama_cpp(args.llama_cpp, checkpoint, text, chunks))
            peer = f"{theirs:.3g} | {ours / theirs:.2f}"
        print(f"| {Path(run).name} | {ours:.3g} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
