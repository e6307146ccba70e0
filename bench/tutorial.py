#!/usr/bin/env python3
"""Runs the commands of docs/tutorial.md from start to end, and prints what each says and each step's p95."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL_PORT, GATEWAY_PORT, APPLICATION_PORT, WATCH_PORT = 8080, 8081, 8000, 4318
URL = f"http://127.0.0.1:{APPLICATION_PORT}/ask"
SERVE = f"miser serve HuggingFaceTB/SmolLM2-135M-Instruct --otlp-endpoint http://127.0.0.1:{WATCH_PORT}"
SLO = "--slo ttft.p95=1s"
STEPS = {"1-slow": "", "2-cached": " --time-last", "3-streamed": " --time-last --stream"}
JUDGED = (0, 1, 3)  # the exit statuses for a target that is met, cannot be judged, or is missed


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Shell:
    folder: Path
    environment: dict[str, str]

    def run(self, command: str, statuses: tuple[int, ...] = (0,)) -> None:
        print(f"\n$ {command}", flush=True)
        began = time.monotonic()
        done = subprocess.run(command, shell=True, cwd=self.folder, env=self.environment, stderr=subprocess.STDOUT)
        print(f"[exit status {done.returncode} after {time.monotonic() - began:.0f} s]", flush=True)
        if done.returncode not in statuses:
            sys.exit(f"this failed: {command}")

    @contextmanager
    def running(self, command: str, port: int, ready: str = "") -> Iterator[None]:
        """Waits for its port, and for `ready` in its log. Ends it as Ctrl-C does, and prints its result."""
        if is_open(port):
            sys.exit(f"the tutorial needs port {port}, which is taken")
        print(f"\n$ {command} &", flush=True)
        with tempfile.NamedTemporaryFile() as errors:
            process = subprocess.Popen(
                f"exec env {command}", shell=True, cwd=self.folder, env=self.environment, stderr=errors
            )
            try:
                while not (is_open(port) and ready in Path(errors.name).read_text()):
                    if process.poll() is not None:
                        sys.exit(f"this failed: {command}\n{Path(errors.name).read_text()}")
                    time.sleep(0.1)
                yield
            finally:
                print(f"\n[Ctrl-C: {command}]", flush=True)
                process.send_signal(signal.SIGINT)
                process.wait()


def application(model_port: int, switches: str) -> str:
    return f"OPENAI_BASE_URL=http://127.0.0.1:{model_port}/v1 python app.py xquad.en.json{switches}"


def follow(shell: Shell, requests: int, confirm_requests: int) -> None:
    load = f"--body-template request.json --workload questions.jsonl --requests {requests} {SLO}"
    shell.run("python questions.py xquad.en.json > questions.jsonl")
    with shell.running(SERVE, MODEL_PORT, "ready at"):
        earlier = ""
        for index, (step, switches) in enumerate(STEPS.items()):
            with (
                shell.running(f"miser watch {SLO} -o {step}.jsonl", WATCH_PORT),
                shell.running(application(MODEL_PORT, switches), APPLICATION_PORT),
            ):
                shell.run(f"miser measure {URL} {load} --skip {100 * index} -o {step}.json", JUDGED)
            if earlier:
                shell.run(f"miser reassess {earlier}.jsonl {step}.jsonl {SLO}", JUDGED)
            earlier = step
        with shell.running(f"OTEL_SDK_DISABLED=true {application(GATEWAY_PORT, STEPS[earlier])}", APPLICATION_PORT):
            shell.run(
                f"miser tune http://127.0.0.1:{MODEL_PORT} --application {URL} --port {GATEWAY_PORT} {load} "
                f"--confirm-requests {confirm_requests} --max-quality-loss 10%",
                JUDGED,
            )
            shell.run("cat miser.yaml")
            with shell.running("miser edge --config miser.yaml", GATEWAY_PORT, "ready at"):
                question = json.dumps({"question": "What year did Tesla die?"})
                shell.run(f"curl -sS {URL} -H 'Content-Type: application/json' -d '{question}' -w '\\n'")


def print_steps(folder: Path) -> None:
    tuning = json.loads((folder / "miser-tuning/tuning.json").read_text())
    print(f"\n{'run':40} first token, p50 and p95 (ms)")
    for name in [f"{step}.json" for step in STEPS] + [f"miser-tuning/{run}" for run in tuning["runs"]]:
        first = json.loads((folder / name).read_text())["summary"]["ttft_ms"]
        print(f"{name:40} {first['p50']:8.0f} {first['p95']:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=Path, help="xquad.en.json")
    parser.add_argument("folder", type=Path, help="a new one, for the tutorial's files")
    parser.add_argument("--miser", type=Path, default=ROOT / "build/release/miser")
    parser.add_argument("--venv", type=Path, required=True, help="with examples/assistant/requirements.txt")
    parser.add_argument("--requests", type=int, default=30)
    parser.add_argument("--confirm-requests", type=int, default=72)
    options = parser.parse_args()

    options.folder.mkdir(parents=True)
    for name in ("app.py", "instructions.txt", "questions.py", "request.json"):
        (options.folder / name).symlink_to(ROOT / "examples/assistant" / name)
    (options.folder / "xquad.en.json").symlink_to(options.xquad.resolve(strict=True))
    path = [str(options.miser.resolve(strict=True).parent), str(options.venv.resolve() / "bin"), os.environ["PATH"]]
    began = time.monotonic()
    follow(Shell(options.folder, os.environ | {"PATH": ":".join(path)}), options.requests, options.confirm_requests)
    print_steps(options.folder)
    print(f"\nThe tutorial took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
