#!/usr/bin/env python3
"""Measures `miser edge` beside other proxies, and its routing and hedging. Use an idle machine."""

import argparse
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

from served import Served, served

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from paced_server import paced_server

KEY = "sk-bench-0123456789abcdef"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NGINX = """daemon off; worker_processes 1; worker_rlimit_nofile 20000; pid nginx.pid; error_log stderr;
events {{ worker_connections 16000; }}
http {{
  access_log off; client_body_buffer_size 64k; client_body_temp_path body; keepalive_requests 1000000;
  upstream workers {{ server {upstream}; keepalive 64; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    location / {{ proxy_pass http://workers; }}
  }}
}}"""


@contextmanager
def peer(command: Callable[[Path, int], list[str]], **variables: str) -> Iterator[Served]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        words = command(Path(folder), port)
        process = subprocess.Popen(
            words, stdout=subprocess.DEVNULL, cwd=folder, env=os.environ | variables, start_new_session=True
        )
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield Served(port, process.pid)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def proxies(args: argparse.Namespace, url: str) -> dict[str, AbstractContextManager[Served]]:
    def nginx(folder: Path, port: int) -> list[str]:
        (folder / "nginx.conf").write_text(NGINX.format(upstream=url.removeprefix("http://"), port=port))
        return [args.nginx, "-p", str(folder), "-c", "nginx.conf"]

    def litellm(folder: Path, port: int) -> list[str]:
        model = {"model": "openai/paced", "api_base": f"{url}/v1", "api_key": "none"}
        config = {
            "model_list": [{"model_name": "paced", "litellm_params": model}],
            "general_settings": {"master_key": KEY},
        }
        (folder / "config.yaml").write_text(json.dumps(config | {"litellm_settings": {"telemetry": False}}))
        return [args.litellm, "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]

    all_: dict[str, AbstractContextManager[Served]] = {"miser": served(args.miser, url, "--api-key", KEY, verb="edge")}
    if args.nginx:
        all_["nginx"] = peer(nginx)
    if args.litellm:
        all_["LiteLLM"] = peer(litellm, LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOG="ERROR")
    return all_


def measured(args: argparse.Namespace, url: str, load: str) -> Any:
    command = [args.miser, "measure", url, "--api-key", KEY, *load.split(), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def delay(args: argparse.Namespace) -> None:
    """The first token's delay over that of the upstream alone, in the same round."""
    print("| proxy | prompt tokens | added at p50 | added at p99 |\n| --- | --: | --: | --: |")
    with paced_server(args.miser.parent, first_ms=1, gap_ms=0.2) as upstream, ExitStack() as stack:
        urls = {name: stack.enter_context(proxy).url for name, proxy in proxies(args, upstream.url).items()}
        for tokens in (64, 2048):
            load = f"--model paced --turns 1 --shared-prefix 0 --prompt-tokens {tokens} --output-tokens 4 --duration 3s"
            rounds = [
                {
                    name: measured(args, url, load)["summary"]["ttft_ms"]
                    for name, url in {"": upstream.url, **urls}.items()
                }
                for _ in range(args.rounds)
            ]
            for name in urls:
                added = (median(each[name][p] - each[""][p] for each in rounds) for p in ("p50", "p99"))
                print(f"| {name} | {tokens} | {' | '.join(f'{ms:.2f} ms' for ms in added)} |", flush=True)


def resident_bytes(pid: int) -> int:
    """With its children."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
    return own + sum(resident_bytes(int(child)) for child in children)


def most_open(requests: list[Any]) -> int:
    """Of the streams between their first chunk and their end."""
    steps = sorted(
        step for each in requests if each["chunks_ms"] for step in ((each["chunks_ms"][0], 1), (each["ended_ms"], -1))
    )
    count = most = 0
    for _, change in steps:
        count += change
        most = max(most, count)
    return most


def streams(args: argparse.Namespace) -> None:
    load = "--model paced --turns 1 --shared-prefix 0 --prompt-tokens 512 --output-tokens 30 --cold-requests 0"
    load += " --requests 5000 --rate 1000 --arrival constant --timeout 60s"
    print("| proxy | streams at once | failed | first token, p99 | peak memory |\n| --- | --: | --: | --: | --: |")
    with paced_server(args.miser.parent, gap_ms=500) as upstream:
        for name, proxy in proxies(args, upstream.url).items():
            with proxy as running:
                peaks: list[int] = []
                ended = threading.Event()

                def watch(pid: int = running.pid, peaks: list[int] = peaks, ended: threading.Event = ended) -> None:
                    while not ended.wait(0.2):
                        peaks.append(resident_bytes(pid))

                watcher = threading.Thread(target=watch)
                watcher.start()
                run = measured(args, running.url, load)
                ended.set()
                watcher.join()
            first = run["summary"]["ttft_ms"]["p99"]
            cells = [most_open(run["requests"]), run["summary"]["errors"], f"{first:,.1f} ms" if first else "-"]
            print(f"| {name} | {' | '.join(map(str, cells))} | {max(peaks) / 1e6:.0f} MB |", flush=True)


def compare(args: argparse.Namespace, urls: list[str], flags: tuple[str, str], load: str, figure: str) -> None:
    ratios = []
    for seed in range(args.rounds):
        summaries = []
        for flag in flags:
            with served(args.miser, *urls, flag, verb="edge") as edge:
                summaries.append(summary := measured(args, edge.url, f"{load} --seed {seed}")["summary"])
            times = summary["ttft_ms"]
            print(
                flag,
                f"p50 {times['p50']:.0f} ms, {figure} {times[figure]:.0f} ms, {summary['errors']} errors,",
                f"cached {summary['cached_share']}",
            )
        ratios.append(summaries[0]["ttft_ms"][figure] / summaries[1]["ttft_ms"][figure])
    print(f"{figure} is {median(ratios):.2f} times lower; the rounds: {', '.join(f'{each:.2f}' for each in ratios)}")


def prefixes(args: argparse.Namespace) -> None:
    load = "--workload chat --turns 8 --shared-prefix 64 --prompt-tokens 128 --output-tokens 24 --cold-requests 0"
    with ExitStack() as stack:
        urls = [
            stack.enter_context(served(args.miser, SMALL, "--threads=1", "--kv-memory=256MiB")).url for _ in range(4)
        ]
        compare(
            args, urls, ("--balance=round-robin", "--balance=predicted"), f"{load} --concurrency 2 --requests 96", "p95"
        )


def hedging(args: argparse.Namespace) -> None:
    load = "--turns 1 --shared-prefix 0 --prompt-tokens 64 --output-tokens 4 --rate 200 --requests 2000"
    with paced_server(args.miser.parent, first_ms=100, jitter=0.3, stalls=0.05, stall_ms=2000) as upstream:
        compare(args, [upstream.url], ("--retries=2", "--hedge-after=auto"), load, "p99")


def main() -> None:
    parts = {part.__name__: part for part in (delay, streams, prefixes, hedging)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--miser", type=Path, default=Path("build/release/miser"), help="with paced_server beside it")
    parser.add_argument("--nginx", help="the program")
    parser.add_argument("--litellm", help="likewise")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.miser = args.miser.resolve()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
