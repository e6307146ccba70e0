#!/usr/bin/env python3
"""Checks `miser measure`, and optionally AIPerf, against a server with known delays, and prints a Markdown table.

The truth is the server's own log of that very run. The tool gets one core and the server another; run nothing else.
The exit status is 1 if miser misses a goal. The send lag must be under 5 ms at p99. At "scale", 2,000 streams and
50,000 chunks a second must be held; at the other loads, every percentile must be within 1 ms or 2%.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from paced_server import paced_server

PERCENTILES = (50, 95, 99)
PROMPT_TOKENS = 100
MAX_LAG_MS = 5
PATIENCE = 140  # seconds for one run

Percentiles = dict[str, list[float]]  # by metric, in milliseconds


@dataclass(frozen=True)
class Scenario:
    rate: int  # of Poisson arrivals
    requests: int
    tokens: int
    server: dict[str, float]
    streams: int = 0  # that must be held
    chunk_rate: int = 0  # likewise


SCENARIOS = {
    "light": Scenario(40, 600, 16, {"first_ms": 20, "gap_ms": 5}),
    "queue": Scenario(12, 240, 16, {"first_ms": 30, "prompt_token_ms": 0.3, "gap_ms": 5, "slots": 2}),
    "busy": Scenario(250, 3000, 100, {"first_ms": 100, "gap_ms": 40}),
    "scale": Scenario(515, 7725, 100, {"first_ms": 100, "gap_ms": 40}, streams=2000, chunk_rate=50_000),
}


@dataclass
class Reported:
    percentiles: Percentiles
    lag_p99: float | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    command: Callable[[str, Scenario], str]  # from the URL; its words have no spaces
    program: Path
    read: Callable[[Path], Reported]  # from the folder that it ran in


def miser(program: Path) -> Tool:
    def command(url: str, load: Scenario) -> str:
        return (
            f"measure {url} --rate {load.rate} --requests {load.requests} --prompt-tokens {PROMPT_TOKENS} "
            f"--output-tokens {load.tokens} --turns 1 --cold-requests 0 -o run.json"
        )

    def read(folder: Path) -> Reported:
        summary = json.loads((folder / "run.json").read_text())["summary"]
        names = ("ttft", "itl", "tpot", "total")
        figures = {name: [summary[name + "_ms"][f"p{p}"] for p in PERCENTILES] for name in names}
        return Reported(figures, summary["lag_ms"]["p99"])

    return Tool("miser", command, program, read)


def aiperf(program: Path) -> Tool:
    def command(url: str, load: Scenario) -> str:
        return (
            f"profile --url {url} --model paced --endpoint-type chat --streaming --request-rate {load.rate} "
            f"--request-count {load.requests} --isl {PROMPT_TOKENS} --osl {load.tokens} --use-server-token-count "
            "--tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --no-gpu-telemetry --no-server-metrics --ui none "
            "--artifact-dir out"
        )

    def read(folder: Path) -> Reported:
        summary = json.loads((folder / "out/profile_export_aiperf.json").read_text())
        names = {
            "ttft": "time_to_first_token",
            "itl": "inter_chunk_latency",
            "tpot": "inter_token_latency",
            "total": "request_latency",
        }
        return Reported({ours: [summary[theirs][f"p{p}"] for p in PERCENTILES] for ours, theirs in names.items()})

    return Tool("AIPerf", command, program, read)


def processes_of(session: int) -> dict[int, tuple[float, int]]:
    """By process: CPU seconds so far, and bytes in memory, with shared pages divided among their users."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if os.getsid(int(folder.name)) == session:
                stat = (folder / "stat").read_text().rpartition(")")[2].split()
                kilobytes = int((folder / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
                found[int(folder.name)] = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK"), kilobytes * 1024
    return found


def run_watched(command: list[str], folder: Path) -> tuple[float, int]:
    """The CPU seconds and peak bytes of the command, with all of its processes."""
    cpu: dict[int, float] = {}
    peak = 0
    deadline = time.monotonic() + PATIENCE
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, start_new_session=True)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        now = processes_of(process.pid)
        cpu |= {pid: seconds for pid, (seconds, _) in now.items()}
        peak = max(peak, sum(size for _, size in now.values()))
        if time.monotonic() > deadline:
            os.killpg(process.pid, signal.SIGKILL)
        time.sleep(0.5)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        how = f"was stopped after {PATIENCE} s" if time.monotonic() > deadline else f"ended with {process.returncode}"
        raise RuntimeError(f"{command[3]} {how}:\n{(folder / 'output').read_text()[-2000:]}")
    return max(sum(cpu.values()), usage.ru_utime + usage.ru_stime), max(peak, usage.ru_maxrss * 1024)


def true_percentiles(log: list[dict[str, Any]]) -> Percentiles:
    samples = {
        "ttft": [request["sends"][0] - request["received"] for request in log],
        "itl": [later - earlier for request in log for earlier, later in pairwise(request["sends"])],
        "tpot": [(request["sends"][-1] - request["sends"][0]) / (len(request["sends"]) - 1) for request in log],
        "total": [request["sends"][-1] - request["received"] for request in log],
    }
    cuts = {name: quantiles(values, n=100, method="inclusive") for name, values in samples.items()}
    return {name: [values[p - 1] for p in PERCENTILES] for name, values in cuts.items()}


def load_held(log: list[dict[str, Any]]) -> tuple[float, float]:
    """The median number of open streams, and the chunks a second, from the first reply's end to the last request."""
    start, end = log[0]["sends"][-1], log[-1]["received"]
    moments = [start + (end - start) * step / 20 for step in range(20)]
    streams = median(sum(request["received"] <= at < request["sends"][-1] for request in log) for at in moments)
    return streams, sum(start <= at < end for request in log for at in request["sends"]) / (end - start) * 1000


def compare(tool: Tool, name: str, build_dir: Path, core: int) -> bool:
    """Prints a row, and tells whether it meets the goals."""
    load = SCENARIOS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with paced_server(build_dir, folder / "log", jitter=0.5, **load.server) as server:
            command = ["taskset", "-c", str(core), str(tool.program), *tool.command(server.url, load).split()]
            cpu, memory = run_watched(command, folder)
            log = server.requests()[-load.requests :]
        reported = tool.read(folder)
    streams, chunk_rate = load_held(log)
    cells = [name, tool.name, f"{streams:,.0f}", f"{chunk_rate:,.0f}"]
    accurate = True
    held = streams >= load.streams and chunk_rate >= load.chunk_rate and (reported.lag_p99 or 0) < MAX_LAG_MS
    for metric, truths in true_percentiles(log).items():
        pairs = list(zip(reported.percentiles[metric], truths, strict=True))
        accurate &= all(abs(seen - truth) <= max(1, 0.02 * truth) for seen, truth in pairs)
        cells.append(f"{max((seen - truth for seen, truth in pairs), key=abs):+,.2f}")
    lag = "" if reported.lag_p99 is None else f"{reported.lag_p99:.2f}"
    cells += [lag, "yes" if accurate else "no", f"{cpu:.1f}", f"{memory / 1e6:,.0f}"]
    print("| " + " | ".join(cells) + " |", flush=True)
    return held and (accurate or load.streams > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=Path("build/release"), help="has miser and paced_server")
    parser.add_argument("--aiperf", type=Path, help="its program")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    arguments = parser.parse_args()
    build_dir = arguments.build_dir.resolve()
    server_core, *others = sorted(os.sched_getaffinity(0))
    if not others:
        parser.error("this needs two cores")
    os.sched_setaffinity(0, {server_core})

    print("Errors are in milliseconds, at the worst of p50, p95 and p99.\n")
    print("| load | tool | streams | chunks/s | ttft | itl | tpot | total | lag p99 | accurate | CPU s | MB |")
    print("| --- " * 12 + "|")
    passed = True
    for name in arguments.scenarios:
        passed &= compare(miser(build_dir / "miser"), name, build_dir, others[-1])
        if not arguments.aiperf:
            continue
        try:
            compare(aiperf(arguments.aiperf.absolute()), name, build_dir, others[-1])
        except RuntimeError as error:
            print(f"| {name} | AIPerf | did not finish |")
            print(error, file=sys.stderr)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
