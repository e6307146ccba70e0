"""Runs miser and its peers on one GGUF file, each through its own benchmark program."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

WARM_UP_TOKENS = 16
LAUNCH = "launch"
PEAK_MEMORY = "peak-memory"

Figures = dict[str, float]  # by case: tokens a second, but seconds for LAUNCH and bytes for PEAK_MEMORY


@dataclass(frozen=True)
class Case:
    """A row, under the name that `miser bench --cases` gives it."""

    name: str
    prefill: int
    streams: int
    depth: int

    @staticmethod
    def parse(name: str) -> "Case":
        match = re.fullmatch(r"prefill-(\d+)|decode(?:-(\d+)-streams)?(?:-at-(\d+))?", name)
        if not match:
            raise ValueError(f"{name!r} is no case")
        return Case(name, int(match[1] or 0), int(match[2] or 1), int(match[3] or 0))


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_bytes: int


def run(*command: object) -> Finished:
    """In a scratch folder, since some peers leave logs where they run. Paths must be absolute."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as output:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output, cwd=scratch)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode != 0:
        raise RuntimeError(f"{command[0]} ended with status {process.returncode}:\n{text[-2000:]}")
    return Finished(text, seconds, usage.ru_maxrss * 1024)


def is_large(model: Path) -> bool:
    return model.stat().st_size > 300e6


def decode_tokens(model: Path) -> int:
    return 16 if is_large(model) else 48


def last_json(output: str) -> str:
    return next(line for line in reversed(output.splitlines()) if line.startswith("{"))


def listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def speeds(self, model: Path, cases: list[Case], threads: int) -> Figures:
        """Leaves out the cases that the engine cannot run."""

    def launch(self, model: Path, threads: int) -> Finished | None:
        """Runs until the first token. None if the engine does not repack its weights, and so starts with less to do."""


@dataclass(frozen=True)
class Miser:
    program: Path
    name: str = "miser"

    def speeds(self, model: Path, cases: list[Case], threads: int) -> Figures:
        names = ",".join(case.name for case in cases)
        options = ["--threads", threads, "--rounds", 1, "--decode-tokens", decode_tokens(model), "--json"]
        report = json.loads(last_json(run(self.program, "bench", model, "--cases", names, *options).output))
        figures = {row["name"]: row["tokens_per_s"] for row in report["cases"]}
        for case, row in zip(cases, report["cases"], strict=True):
            figures[f"{case.name}:share"] = row["int8_share" if case.prefill else "memory_share"]
        return figures

    def launch(self, model: Path, threads: int) -> Finished:
        with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
            # The peers read a prompt of one token too.
            template.write("{{ messages[0].content }}")
            template.flush()
            options = ["--threads", threads, "--max-tokens", 1, "--chat-template", template.name]
            return run(self.program, "chat", model, "-p", "Hi", *options)


@dataclass(frozen=True)
class LlamaCpp:
    """llama.cpp or a fork, under one choice of settings."""

    name: str
    folder: Path
    bench_flags: tuple[str, ...]
    batched_flags: tuple[str, ...]
    no_warm_up: tuple[str, ...]

    def bench(self, model: Path, threads: int, *flags: object) -> Finished:
        common = ["-m", model, "-t", threads, "-r", 1, "-o", "json", *self.bench_flags, *self.no_warm_up]
        return run(self.folder / "llama-bench", *common, *flags)

    def batched(self, model: Path, threads: int, cases: list[Case]) -> Figures:
        """Decode cases of one depth. A single stream's prompt is timed on the way."""
        depth, tokens, streams = max(cases[0].depth, 1), decode_tokens(model), [case.streams for case in cases]
        shape = ["-c", max(streams) * (depth + tokens + 256), "-npp", depth, "-ntg", tokens, "-npl", listed(streams)]
        common = ["-m", model, "-t", threads, "-tb", threads, *self.batched_flags]
        output = run(self.folder / "llama-batched-bench", *common, *shape).output
        figures: Figures = {}
        for case, row in zip(cases, re.findall(r"\|((?: *[\d.]+ \|){10})", output), strict=True):
            cells = row.split("|")
            figures[case.name] = float(cells[7])
            if case.streams == 1:
                figures[f"prefill-{depth}"] = float(cells[5])
        return figures

    def single(self, model: Path, threads: int, cases: list[Case]) -> Figures:
        """Cases that start empty, after a short prompt: llama-bench's own warm-up would run each of them twice."""
        prefills, decodes = [case for case in cases if case.prefill], [case for case in cases if not case.prefill]
        prompts = listed([WARM_UP_TOKENS, *(case.prefill for case in prefills)])
        output = self.bench(model, threads, "-p", prompts, "-n", decode_tokens(model) if decodes else 0).output
        speeds = re.findall(r'"avg_ts": ([\d.]+)', output)[1:]
        return {case.name: float(speed) for case, speed in zip(prefills + decodes, speeds, strict=True)}

    def speeds(self, model: Path, cases: list[Case], threads: int) -> Figures:
        figures: Figures = {}
        batched = [case for case in cases if case.depth or case.streams > 1]
        for depth in {case.depth for case in batched}:
            figures |= self.batched(model, threads, [case for case in batched if case.depth == depth])
        rest = [case for case in cases if case.name not in figures]
        return figures | (self.single(model, threads, rest) if rest else {})

    def launch(self, model: Path, threads: int) -> Finished | None:
        launched = self.bench(model, threads, "-p", 0, "-n", 1, "-v")
        return launched if re.search(r"CPU_REPACK model buffer|Repacked \d+ tensors", launched.output) else None


def llama_cpp(folder: Path) -> list[Engine]:
    return [LlamaCpp("llama.cpp", folder, ("-fa", "1"), ("-fa", "on"), ("--no-warmup",))]


def ik_llama_cpp(folder: Path) -> list[Engine]:
    return [
        LlamaCpp("ik_llama.cpp", folder, ("-fa", "1"), ("-fa", "on"), ("-w", "0")),
        LlamaCpp("ik_llama.cpp -rtr", folder, ("-fa", "1", "-rtr", "1"), ("-fa", "on", "-rtr"), ("-w", "0")),
    ]


@dataclass(frozen=True)
class OpenVino:
    python: Path
    name: str = "OpenVINO"

    def speeds(self, model: Path, cases: list[Case], threads: int) -> Figures:
        wanted = {
            case.name: [case.prefill or max(case.depth, 1), 1 if case.prefill else decode_tokens(model) + 1]
            for case in cases
            if case.streams == 1
        }
        if not wanted:
            return {}
        script = Path(__file__).absolute().with_name("openvino_peer.py")
        try:
            return dict(json.loads(last_json(run(self.python, script, model, threads, json.dumps(wanted)).output)))
        except RuntimeError as error:
            print(f"OpenVINO cannot run {model.name}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
            return {}

    def launch(self, model: Path, threads: int) -> None:
        return None
