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

DECODE_TOKENS = 32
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


def last_json(output: str) -> str:
    return next(line for line in reversed(output.splitlines()) if line.startswith("{"))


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
        options = ["--threads", threads, "--rounds", 1, "--decode-tokens", DECODE_TOKENS, "--json"]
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
    repacks: bool = True

    def bench(self, model: Path, threads: int, *flags: object) -> Finished:
        common = ["-m", model, "-t", threads, "-r", 1, "-o", "json", *self.bench_flags]
        return run(self.folder / "llama-bench", *common, *flags)

    def batched(self, model: Path, threads: int, depth: int, streams: int) -> tuple[float, float]:
        """The speeds of reading the prompts and of decoding after them."""
        shape = ["-c", streams * (depth + DECODE_TOKENS + 256), "-npp", depth, "-ntg", DECODE_TOKENS, "-npl", streams]
        common = ["-m", model, "-t", threads, "-tb", threads, *self.batched_flags]
        output = run(self.folder / "llama-batched-bench", *common, *shape).output
        cells = re.findall(r"\|((?: *[\d.]+ \|){10})", output)[-1].split("|")
        return float(cells[5]), float(cells[7])

    def speeds(self, model: Path, cases: list[Case], threads: int) -> Figures:
        figures: Figures = {}
        for case in cases:
            if case.depth or case.streams > 1:
                prefill, figures[case.name] = self.batched(model, threads, max(case.depth, 1), case.streams)
                if case.streams == 1:
                    figures[f"prefill-{case.depth}"] = prefill
        # llama-bench warms up with a whole run, so it gets only what was not timed on the way above.
        for case in cases:
            if case.name not in figures:
                output = self.bench(
                    model, threads, "-p", case.prefill, "-n", 0 if case.prefill else DECODE_TOKENS
                ).output
                figures[case.name] = float(re.findall(r'"avg_ts": ([\d.]+)', output)[0])
        return figures

    def launch(self, model: Path, threads: int) -> Finished | None:
        return self.bench(model, threads, "-p", 0, "-n", 1, *self.no_warm_up) if self.repacks else None


def llama_cpp(folder: Path) -> list[Engine]:
    return [LlamaCpp("llama.cpp", folder, ("-fa", "1"), ("-fa", "on"), ("--no-warmup",))]


def ik_llama_cpp(folder: Path) -> list[Engine]:
    return [
        LlamaCpp("ik_llama.cpp", folder, ("-fa", "1"), ("-fa", "on"), ("-w", "0"), repacks=False),
        LlamaCpp("ik_llama.cpp -rtr", folder, ("-fa", "1", "-rtr", "1"), ("-fa", "on", "-rtr"), ("-w", "0")),
    ]


@dataclass(frozen=True)
class OpenVino:
    python: Path
    name: str = "OpenVINO"

    def speeds(self, model: Path, cases: list[Case], threads: int) -> Figures:
        wanted = {
            case.name: [case.prefill or max(case.depth, 1), 1 if case.prefill else DECODE_TOKENS + 1]
            for case in cases
            if case.streams == 1
        }
        script = Path(__file__).absolute().with_name("openvino_peer.py")
        try:
            return dict(json.loads(last_json(run(self.python, script, model, threads, json.dumps(wanted)).output)))
        except RuntimeError as error:
            print(f"OpenVINO cannot run {model.name}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
            return {}

    def launch(self, model: Path, threads: int) -> None:
        return None
