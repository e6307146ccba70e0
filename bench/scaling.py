#!/usr/bin/env python3
"""Time and peak memory at a large size and at a tenth of it. Run it with tests/ on the PYTHONPATH."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from report_runs import run_of, traffic
from running_server import serving

Cost = tuple[float, float]  # seconds, and peak megabytes: of a server, beyond what it had before


def of_command(words: Sequence[object], folder: Path, text: str = "") -> Cost:
    """GNU time's, since a child of this process would start with this one's memory as its peak."""
    command = ["time", "-o", folder / "cost", "-f", "%M", *words]
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 3), done.stderr
    return time.perf_counter() - start, int((folder / "cost").read_text().split()[-1]) / 1024


class Cases:
    def __init__(self, miser: Path, model: str, folder: Path) -> None:
        self.miser, self.model, self.folder = miser, model, folder

    def of_request(self, path: str, body: Any, status: int) -> Cost:
        with serving([self.miser, "serve", self.model, "--threads=1"], self.folder) as server:
            process = Path(f"/proc/{server.process.pid}")

            def peak() -> float:
                return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024

            data = json.dumps(body).encode()
            (process / "clear_refs").write_text("5")
            before, start = peak(), time.perf_counter()
            reply = server.send(path, data)
            cost = time.perf_counter() - start, peak() - before
        assert reply.status == status, reply.text
        return cost

    def word(self, size: int) -> Cost:
        return self.of_request("/tokenize", {"content": "".join(random.Random(0).choices("etaoin", k=size))}, 200)

    def messages(self, count: int) -> Cost:
        """It is parsed, rendered and tokenized, and then refused as longer than the context."""
        text = "A message of some length, as in a real conversation. " * 15
        chat = [{"role": ("user", "assistant")[i % 2], "content": f"{i} {text}"} for i in range(count)]
        return self.of_request("/v1/chat/completions", {"messages": chat}, 400)

    def recording(self, count: int) -> Cost:
        path = self.folder / "traffic.jsonl"
        line = {
            "recording": "2026-03-02T09:14:07.532Z",
            "outcome": "ok",
            "output_tokens": 1,
            "url": "/v1/chat/completions",
        }
        with path.open("w") as file:
            for i in range(count):
                body = {"messages": [{"role": "user", "content": f"{i}: " + "What is this about? " * 20}]}
                print(json.dumps(line | {"offset_ms": i, "body": body}), file=file)
        server = [str(self.miser.with_name("paced_server")), "--first-ms", "0", "--gap-ms", "0"]
        with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as paced:
            assert paced.stdout
            url = f"http://127.0.0.1:{int(paced.stdout.readline())}"
            flags = ["--workload", path, "--concurrency=8", f"--requests={count}", "-o", self.folder / "replayed.json"]
            try:
                return of_command([self.miser, "measure", url, *flags], self.folder)
            finally:
                paced.kill()

    def run_file(self, command: str, count: int) -> Cost:
        path = self.folder / f"run-{count}.json"
        if not path.exists():
            path.write_text(json.dumps(run_of(traffic(count, 4))))
        more: dict[str, list[object]] = {"isolate": [], "reassess": [path], "report": ["-o", self.folder / "r.html"]}
        return of_command([self.miser, command, path, *more[command]], self.folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--miser", type=Path, default=Path("build/release/miser"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = Cases(arguments.miser, arguments.model, Path(folder))
        table: list[tuple[str, Callable[[int], Cost], int]] = [
            ("a word of {:,} letters, to `/tokenize`", cases.word, 1_000_000),
            ("a chat of {:,} messages, until it is tokenized", cases.messages, 1000),
            ("`measure` replays {:,} recorded requests", cases.recording, 100_000),
        ]
        for name in ("isolate", "reassess", "report"):
            table.append((f"`{name}` on {{:,}} requests", partial(cases.run_file, name), 100_000))
        print("| input | time | for a tenth | ratio | peak memory | for a tenth |\n| --- |" + " --: |" * 5)
        for label, measure, size in table:
            rounds = [(*measure(size), *measure(size // 10)) for _ in range(arguments.rounds)]
            seconds, memory, short, small = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(each[0] / each[2] for each in rounds)
            times = f"{seconds:.3f} s | {short:.3f} s | {ratio:.1f}"
            print(f"| {label.format(size)} | {times} | {memory:.0f} MB | {small:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
