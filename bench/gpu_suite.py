"""Builds the CUDA back end, runs the op suite, also under compute-sanitizer, and times models of 1B and 8B shape.

It needs a GPU, the CUDA toolkit, CMake and PyTorch, whose package also has fmt's headers. transformers is the peer.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
STAGES = ["build", "check", "sanitize", "time"]
CASES = "decode,decode-at-4096,decode-16-streams,decode-64-streams,prefill-512,prefill-2048"
DECODE_TOKENS = 32


@dataclass(frozen=True)
class Shape:
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SHAPES = {
    "1b": Shape(16, 2048, 8192, 32, 8, 128256),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "tiny": Shape(1, 256, 256, 4, 2, 64),
}
# Shares of the measured memory rate for decoding, and of the measured product rate for prompts.
TARGETS = {("8b", "bf16", "decode"): 0.75, ("8b", "q4_0", "decode"): 0.6} | {
    ("8b", kind, "prefill-2048"): 0.6 for kind in ("bf16", "q4_0")
}
PEER_TARGET = 3


def build(folder: Path) -> None:
    fmt = Path(torch.__file__).parent / "include/fmt"
    subprocess.run(["cmake", "-S", ROOT / "bench/cuda", "-B", folder, f"-DFMT={fmt}"], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "gpu_bench", "-j", str(os.cpu_count())], check=True)


def results(*command: object) -> list[Any]:
    return [json.loads(line) for line in subprocess.check_output(list(map(str, command))).splitlines()]


def transformers_decoder(shape: Shape, device: str) -> Callable[[], float]:
    """Returns a function that measures tokens a second. The model runs in bf16, with SDPA and without compiling."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**vars(shape)), dtype=torch.bfloat16)
    prompt = torch.ones((1, 1), dtype=torch.long, device=device)

    def speed() -> float:
        start = time.perf_counter()
        model.generate(prompt, do_sample=False, min_new_tokens=DECODE_TOKENS, max_new_tokens=DECODE_TOKENS).tolist()
        return DECODE_TOKENS / (time.perf_counter() - start)

    speed()
    return speed


def verdict(value: float, target: float | None, form: str) -> str:
    return "" if target is None else f"{target:{form}}, {'met' if value >= target else 'MISSED'}"


def time_shape(program: Path, name: str, arguments: argparse.Namespace) -> None:
    """The peer and the ceilings are measured after each of miser's types."""
    peer = transformers_decoder(SHAPES[name], arguments.peer) if arguments.peer != "none" else None
    for kind in arguments.types.split(","):
        rows = results(program, "time", kind, *astuple(SHAPES[name]), *arguments.cases.split(","))
        peer_speed = statistics.median(peer() for _ in range(3)) if peer else None
        [ceilings] = results(program, "ceilings")
        rates = f"copy {ceilings['memory'] / 1e9:.0f} GB/s, cuBLAS {ceilings['bf16'] / 1e12:.0f} TFLOP/s"
        print(f"\n{name}, {kind}; {rates}\n")
        print("| case | tokens/s | of copy | of cuBLAS | target | ms by op, without graphs |\n|" + " --- |" * 6)
        for row in rows:
            speed = row["tokens"] / row["seconds"]
            memory = row["bytes"] / row["seconds"] / ceilings["memory"]
            products = 2 * row["multiply_adds"] / row["seconds"] / ceilings["bf16"]
            share = products if row["case"].startswith("prefill") else memory
            target = verdict(share, TARGETS.get((name, kind, row["case"])), ".0%")
            ops = ", ".join(f"{op} {ms:.1f}" for op, ms in row["ops_ms"].items())
            print(f"| {row['case']} | {speed:.0f} | {memory:.0%} | {products:.0%} | {target} | {ops} |")
            if peer_speed and row["case"] == "decode":
                lead = speed / peer_speed
                target = verdict(lead, PEER_TARGET if name == "8b" else None, "d")
                print(f"| transformers, bf16 | {peer_speed:.0f} | | | {target} | miser is {lead:.2f} times as fast |")
        sys.stdout.flush()


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench/gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--program", type=Path, default=ROOT / "build/gpu/gpu_bench")
    parser.add_argument("--shapes", default="1b,8b", help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--types", default="bf16,q8_0,q4_0")
    parser.add_argument("--cases", default=CASES, help="as for miser bench")
    parser.add_argument("--peer", choices=["cuda", "cpu", "none"], default="cuda", help="where transformers runs")
    arguments = parser.parse_args(words)
    stages, program = arguments.stages or STAGES, arguments.program
    if unknown := {*stages} - {*STAGES} | {*arguments.shapes.split(",")} - {*SHAPES}:
        parser.error(f"unknown: {', '.join(unknown)}")
    if arguments.peer != "none" and not importlib.util.find_spec("transformers"):
        print("transformers is not installed, so there is no peer")
        arguments.peer = "none"

    if "build" in stages:
        build(program.parent)
    if "check" in stages:
        print("{device} passes the {cases} cases of the op suite".format(**results(program, "check")[0]), flush=True)
    for tool in ("memcheck", "racecheck", "synccheck") if "sanitize" in stages else ():
        subprocess.run(["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", program, "check"], check=True)
    for name in arguments.shapes.split(",") if "time" in stages else ():
        time_shape(program, name, arguments)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench/gpu: {error}")
