#!/usr/bin/env python3
"""Compares `miser shrink` with llama.cpp's quantiser, at no more bytes and on the same calibration text.

llama-perplexity measures both files against the BF16 one, on English and Hindi passages of XQuAD from articles that
the calibration text does not have. llama.cpp's files are kept in the work folder, and reused.
"""

import argparse
import json
import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

CALIBRATION_PASSAGES = 100
LANGUAGES = ("en", "hi")


def write_texts(prompts: Path, work: Path) -> None:
    for language in LANGUAGES:
        articles = json.loads((prompts / f"xquad.{language}.json").read_text("utf-8-sig"))["data"]
        passages = [part["context"] for article in articles for part in article["paragraphs"]]
        (work / f"held-out.{language}.txt").write_text("\n\n".join(passages[:-CALIBRATION_PASSAGES]))
        if language == "en":
            (work / "calibration.txt").write_text("\n\n".join(passages[-CALIBRATION_PASSAGES:]))


@dataclass
class Peer:
    programs: Path
    model: Path
    work: Path
    chunks: int

    def run(self, program: str, *arguments: object) -> str:
        command = [str(word) for word in (self.programs / program, *arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout

    def kept(self, suffix: str, program: str, *arguments: object) -> Path:
        """The file that the program writes where "OUT" stands."""
        path = self.work / f"{self.model.stem}.{suffix}"
        if not path.exists():
            partial = path.with_name(f"partial.{path.name}")
            self.run(program, *(partial if word == "OUT" else word for word in arguments))
            partial.rename(path)
        return path

    def quantize(self, kind: str) -> Path:
        text = ("-f", self.work / "calibration.txt", "-c", 512, "-b", 512, "--no-ppl")
        importance = self.kept("imatrix.gguf", "llama-imatrix", "-m", self.model, *text, "-o", "OUT")
        return self.kept(f"{kind}.gguf", "llama-quantize", "--imatrix", importance, self.model, "OUT", kind)

    def divergence(self, file: Path, language: str) -> str:
        text = ("-f", self.work / f"held-out.{language}.txt", "-c", 512, "-b", 512, "--chunks", self.chunks)
        saving = ("-m", self.model, *text, "--kl-divergence-base", "OUT")
        logits = self.kept(f"{language}.{self.chunks}.logits", "llama-perplexity", *saving)
        report = self.run("llama-perplexity", "-m", file, *text, "--kl-divergence-base", logits, "--kl-divergence")
        (mean,) = re.findall(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", report)
        (tail,) = re.findall(r"99\.0% +KLD: +([\d.]+)", report)
        (same,) = re.findall(r"Same top p: +([\d.]+)", report)
        return f"{float(mean[0]):.4f} ± {float(mean[1]):.4f} | {float(tail):.2f} | {float(same):.1f}%"


def shrink(miser: Path, model: Path, output: Path, flags: list[str]) -> str:
    """Its wall time and peak memory."""
    start = time.monotonic()
    process = subprocess.Popen([miser, "shrink", model, "-o", output, *flags], stdout=2)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"miser shrink {' '.join(flags)} failed")
    return f"{(time.monotonic() - start) / 60:.1f} min, {usage.ru_maxrss * 1024 / 1e9:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a BF16 GGUF file")
    parser.add_argument("type", help="llama.cpp's, such as q4_k_m")
    parser.add_argument("runs", nargs="*", metavar="size|TYPE[,generated]", help="for miser; size is that of the peer")
    parser.add_argument("--prompts", type=Path, required=True, help="the folder with xquad.en.json and xquad.hi.json")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, required=True, metavar="DIR")
    parser.add_argument("--chunks", type=int, default=12, help="of 512 tokens, in each language")
    parser.add_argument("--skip-peer", action="store_true", help="leave out llama.cpp's row")
    parser.add_argument("--miser", type=Path, default=Path(__file__).parent.parent / "build/release/miser")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    write_texts(args.prompts, args.work)
    peer = Peer(args.llama_cpp, args.model, args.work, args.chunks)

    def row(name: str, file: Path, cost: str) -> None:
        figures = " | ".join(peer.divergence(file, language) for language in LANGUAGES)
        print(f"| {name} | {file.stat().st_size / 1e6:.1f} | {figures} | {cost} |", flush=True)

    print("| file | MB | English KL | p99 | same top | Hindi KL | p99 | same top | took |\n| --- |" + " --: |" * 8)
    theirs = peer.quantize(args.type)
    if not args.skip_peer:
        row(f"llama.cpp {args.type}", theirs, "")
    for run in args.runs:
        goal, _, generated = run.partition(",")
        flags = ["--size", str(theirs.stat().st_size)] if goal == "size" else ["--quant", goal]
        if not generated:
            flags += ["--calibration", str(args.work / "calibration.txt")]
        ours = args.work / f"{args.model.stem}.miser-{run}.gguf"
        row(f"miser {run}", ours, shrink(args.miser, args.model, ours, flags))


if __name__ == "__main__":
    main()
