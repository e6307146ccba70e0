#!/usr/bin/env python3
"""Measures what the scheduler, the prefix cache and speculation achieve, over HTTP. Run nothing else meanwhile."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from served import Reply, Served, served

REPLY_TOKENS = 128


def read_prompts(path: Path) -> dict[str, list[str]]:
    """By category. MT-Bench's eight count as one, as they do in Spec-Bench."""
    own = {"translation", "summarization", "qa", "math_reasoning", "rag"}
    prompts = defaultdict(list)
    for line in path.read_text().splitlines():
        entry = json.loads(line)
        prompts[entry["category"] if entry["category"] in own else "mt_bench"].append(entry["turns"][0])
    return prompts


def spread_over(prompts: list[str], count: int) -> list[str]:
    return [prompts[i * len(prompts) // count] for i in range(count)]


def article_tokens(server: Served, args: argparse.Namespace, count: int, key: str = "none") -> list[int]:
    """Behind a unique line, since two draws may start with the same article and would then share a cached prefix."""
    articles = read_prompts(args.prompts)["summarization"]
    return server.tokenize("\n".join([uuid.uuid4().hex, *random.sample(articles, 20)]), key)[:count]


def gaps(args: argparse.Namespace) -> None:
    with served(args.miser, args.model, f"--slo={args.slo}") as server, ThreadPoolExecutor(2) as pool:
        prompt = article_tokens(server, args, 4000)
        alone = server.generate(prompt, max_tokens=1, cache_prompt=False).timings["ttft_ms"]
        story = partial(server.generate, max_tokens=600, ignore_eos=True, speculate=False)
        streams = [pool.submit(story, f"Write a long story about {topic}.") for topic in ("a ship", "a fox")]
        time.sleep(1)
        start = time.perf_counter()
        beside = server.generate(prompt, max_tokens=1).timings["ttft_ms"]
        end = time.perf_counter()
        during = [1000 * (b - a) for each in streams for a, b in pairwise(each.result().arrivals) if start < b < end]
    print(
        f"4,000 tokens take {alone / 1000:.1f} s alone and {beside / 1000:.1f} s beside two streams, whose "
        f"{len(during)} gaps are {median(during):.0f} ms at p50, {quantiles(during, n=100)[98]:.0f} ms at p99 "
        f"and {max(during):.0f} ms at most"
    )


def overload(args: argparse.Namespace) -> None:
    def measure(url: str, *flags: object) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            workload = ["--workload=chat", "--prompt-tokens=60-160", "--output-tokens=32", "--turns=1"]
            # Sampled nonsense has characters of several tokens, whose chunks come several steps apart.
            workload.append('--extra-body={"temperature": 0}')
            command = [args.miser, "measure", url, *workload, "--shared-prefix=0", "--json", "-o", f"{folder}/run.json"]
            done = subprocess.run([str(word) for word in (*command, *flags)], capture_output=True, text=True)
        if not done.stdout:
            raise RuntimeError(done.stderr)
        return json.loads(done.stdout)

    def misses(record: Any) -> tuple[bool, bool]:
        """Of the first token, and of any gap: stricter than the target, which allows one gap in a hundred."""
        times = record["chunks_ms"]
        late = record["outcome"] != "ok" or times[0] - record["planned_ms"] > args.ttft_ms
        return late, any(b - a > args.gap_ms for a, b in pairwise(times))

    with served(args.miser, args.model) as server:
        capacity = measure(server.url, "--concurrency=8", "--duration=15s")["summary"]["throughput_rps"]
    print(f"Eight clients with no target get {capacity:.2f} requests a second.\n")
    print("| offered | goodput | admitted | within the target | late | with a long gap | refusal p50 | p99 |")
    print("|" + " --: |" * 8)
    with served(args.miser, args.model, f"--slo={args.slo}") as server:
        for times in (0.5, 1, 3):
            run = measure(server.url, f"--rate={times * capacity}", f"--duration={args.seconds}s", f"--slo={args.slo}")
            records = [record for record in run["requests"] if record["phase"] == run["main_phase"]]
            refusals = sorted(r["ended_ms"] - r["planned_ms"] for r in records if r["outcome"] == "refused")
            missed = [misses(record) for record in records if record["outcome"] != "refused"]
            admitted, good = len(missed), missed.count((False, False))
            late, stalled = map(sum, zip(*missed, strict=True))
            waits = [f"{refusals[int(p * len(refusals))]:.1f} ms" if refusals else "" for p in (0.5, 0.99)]
            print(
                f"| {times * capacity:.2f}/s | {good / args.seconds:.2f}/s | {admitted} of {len(records)} | "
                f"{good / admitted:.0%} | {late} | {stalled} | {' | '.join(waits)} |",
                flush=True,
            )


def prefix(args: argparse.Namespace) -> None:
    rounds = []
    with served(args.miser, args.model, "--api-key=first", "--api-key=second") as server:
        for _ in range(3):
            tokens = article_tokens(server, args, 2048, "first")
            asked = [("first", tokens[2000:2016]), ("first", tokens[2016:2032]), ("second", tokens[2032:])]
            rounds.append([server.generate(tokens[:2000] + end, key, max_tokens=4) for key, end in asked])
    cold, warm, other = (1000 * median(reply.first_token for reply in replies) for replies in zip(*rounds, strict=True))
    print(
        f"16 tokens behind 2,000: {cold:.0f} ms cold and {warm:.0f} ms cached, "
        f"{median(each[0].first_token / each[1].first_token for each in rounds):.0f} times less; "
        f"another key takes {other:.0f} ms, with {max(each[2].timings['cache_n'] for each in rounds)} tokens cached"
    )


def report_speed_up(name: str, pairs: list[tuple[list[Reply], list[Reply]]]) -> None:
    def writing_time(replies: list[Reply]) -> float:
        return sum(reply.timings["predicted_ms"] for reply in replies)

    if any([reply.text for reply in plain] != [reply.text for reply in fast] for plain, fast in pairs):
        raise RuntimeError(f"{name}: speculation changed a reply")
    ratios = [writing_time(plain) / writing_time(fast) for plain, fast in pairs if writing_time(fast) > 0]
    overall = sum(writing_time(plain) for plain, _ in pairs) / sum(writing_time(fast) for _, fast in pairs)
    tried, right = (sum(r.timings[key] for _, fast in pairs for r in fast) for key in ("draft_n", "draft_n_accepted"))
    print(f"| {name} | {median(ratios):.2f} | {overall:.2f} | {right:.0f} of {tried:.0f} |", flush=True)


def in_turns(server: Served, prompts: list[str], **fields: Any) -> tuple[list[Reply], list[Reply]]:
    """The prompts at once, without and then with guesses. Each has a salt of its own, so no earlier reply helps."""
    salts = [uuid.uuid4().hex for _ in prompts]

    def ask(prompt: str, salt: str, **more: Any) -> Reply:
        return server.generate(prompt, **{"cache_salt": salt, "max_tokens": REPLY_TOKENS, **fields, **more})

    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(partial(ask, speculate=False, max_tokens=1), prompts, salts))
        return list(pool.map(partial(ask, speculate=False), prompts, salts)), list(pool.map(ask, prompts, salts))


SPEED_UP_HEADER = "| work | median speed-up | over all tokens | guesses accepted |\n| --- | --: | --: | --: |"


def speculation(args: argparse.Namespace) -> None:
    prompts = read_prompts(args.prompts)
    print(SPEED_UP_HEADER)
    with served(args.miser, args.model) as server:
        rewrites = []
        for article in spread_over(prompts["summarization"], args.count):
            text = " ".join(article.removeprefix("Summarize: ").split()[:90])
            asked = f'Copy this text exactly, but write "said" as "stated":\n\n{text}'
            rewrites.append(in_turns(server, [asked], prediction={"type": "content", "content": text}))
        report_speed_up("rewrite, with `prediction`", rewrites)
        for category, texts in prompts.items():
            report_speed_up(category, [in_turns(server, [text]) for text in spread_over(texts, args.count)])
        for streams in (4, 16):
            batches = [random.Random(i).sample(prompts["mt_bench"], streams) for i in range(3)]
            pairs = [in_turns(server, batch, max_tokens=48, ignore_eos=True) for batch in batches]
            report_speed_up(f"mt_bench, {streams} streams", pairs)


def documents(args: argparse.Namespace) -> None:
    """Two rows of `speculation`, alone, since they need many prompts."""
    prompts = read_prompts(args.prompts)
    print(SPEED_UP_HEADER)
    with served(args.miser, args.model) as server:
        for category in ("summarization", "rag"):
            report_speed_up(category, [in_turns(server, [text]) for text in spread_over(prompts[category], args.count)])


def draft(args: argparse.Namespace) -> None:
    prompts = read_prompts(args.prompts)
    print(SPEED_UP_HEADER)
    with served(args.miser, args.large, f"--draft={args.draft}") as server:
        for category, texts in prompts.items():
            pairs = [in_turns(server, [text], max_tokens=96) for text in spread_over(texts, args.count)]
            report_speed_up(f"{category}, with a draft model", pairs)


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    part.__name__: part for part in (gaps, overload, prefix, speculation, documents, draft)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's questions, as JSON Lines")
    parser.add_argument("--miser", type=Path, default=Path(__file__).absolute().parent.parent / "build/release/miser")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--large", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the model that is drafted")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ttft-ms", type=int, default=2000, help="the target for the first token")
    parser.add_argument("--gap-ms", type=int, default=100, help="the target for the gaps between tokens")
    parser.add_argument("--seconds", type=int, default=40, help="at each rate")
    parser.add_argument("--count", type=int, default=8, help="prompts of each category")
    args = parser.parse_args()
    args.slo = f"ttft.p95={args.ttft_ms}ms,itl.p99={args.gap_ms}ms"
    for part in args.parts:
        PARTS[part](args)


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        sys.exit(f"serving: {error}")
