#!/usr/bin/env python3
"""Measures what keeping fewer documents and the response cache save and cost. Time nothing on a busy machine."""

import argparse
import http.client
import json
import random
import socket
import time
from contextlib import closing
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

from served import served
from xquad import read_cases

KEEP = 5


def retention(args: argparse.Namespace) -> None:
    print("| language | distractors | questions | kept among 5 | as the best 1 |\n| --- | --- | --: | --: | --: |")
    with served(args.miser, args.model) as server:

        def kept(question: str, passages: list[str], keep: int) -> list[int]:
            body = {"messages": [{"role": "user", "content": question}], "documents": passages, "keep_documents": keep}
            with closing(server.post("/apply-template", body)) as connection:
                return list(json.load(connection.getresponse())["context"]["documents_kept"])

        for language in ("en", "hi"):
            for same_article in (False, True):
                cases = read_cases(args.prompts / f"xquad.{language}.json", same_article)
                five, one = (mean(c.gold in kept(c.question, c.passages, n) for c in cases) for n in (KEEP, 1))
                kind = "own article first" if same_article else "other articles"
                print(f"| {language} | {kind} | {len(cases)} | {five:.1%} | {one:.1%} |")


def answers(args: argparse.Namespace) -> None:
    """Each question is asked with all passages and then with five, and with no cache."""
    cases = random.Random(0).sample(read_cases(args.prompts / "xquad.en.json", same_article=True), args.count)
    waits: dict[int, list[float]] = {0: [], KEEP: []}
    tokens: dict[int, list[float]] = {0: [], KEEP: []}
    right: dict[int, list[bool]] = {0: [], KEEP: []}
    with served(args.miser, args.model) as server:
        for case in cases:
            for keep in waits:
                fields: dict[str, Any] = {"documents": case.passages, "keep_documents": keep, "cache_prompt": False}
                prompt = f"Answer briefly from the documents above.\nQuestion: {case.question}"
                reply = server.generate(prompt, max_tokens=40, **fields)
                waits[keep].append(1000 * reply.first_token)
                tokens[keep].append(reply.timings["prompt_n"])
                right[keep].append(any(answer.casefold() in reply.text.casefold() for answer in case.answers))
    print("| passages | median tokens | median first token | replies that contain the answer |\n|" + " --: |" * 4)
    for keep in waits:
        figures = f"{median(tokens[keep]):,.0f} | {median(waits[keep]):,.0f} ms | {sum(right[keep])} of {len(cases)}"
        print(f"| {keep or 20} | {figures} |")
    ratios = [whole / kept for whole, kept in zip(*waits.values(), strict=True)]
    print(f"\nThe first token is {median(ratios):.1f} times sooner at the median, and {min(ratios):.1f} at the least.")
    pairs = list(zip(*right.values(), strict=True))
    print(f"Right only with 20: {pairs.count((True, False))}; only with {KEEP}: {pairs.count((False, True))}.")


def round_trips(port: int, body: dict[str, Any], count: int) -> list[float]:
    """In milliseconds, from the first byte sent to the last received, on one connection."""
    data = json.dumps(body).encode()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(data),
        data,
    )
    ending = b"\r\n0\r\n\r\n" if body["stream"] else b'"response_cache":"hit"}}'
    times = []
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(count):
            start, reply = time.perf_counter(), b""
            connection.sendall(request)
            while not reply.endswith(ending):
                if not (more := connection.recv(1 << 16)):
                    raise http.client.RemoteDisconnected(reply.decode())
                reply += more
            times.append(1000 * (time.perf_counter() - start))
            if b"x-miser-cache: hit" not in reply:
                raise RuntimeError(reply.decode())
    return times


def cpu_ticks() -> tuple[int, int]:
    """Those that a hypervisor gave to other guests, and all."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[-1], sum(ticks)


def hits(args: argparse.Namespace) -> None:
    case = read_cases(args.prompts / "xquad.en.json", same_article=True)[0]
    short = {
        "messages": [{"role": "user", "content": case.question}],
        "temperature": 0,
        "max_tokens": 128,
        "ignore_eos": True,
    }
    print("| request | reply | p50 | p99 | p99.9 | stolen |\n| --- | --- | --: | --: | --: | --: |")
    with served(args.miser, args.model, "--response-cache") as server:
        for body in (short, {**short, "documents": case.passages, "keep_documents": KEEP}):
            with closing(server.post("/v1/chat/completions", body)) as connection:
                connection.getresponse().read()
            for stream in (False, True):
                before = cpu_ticks()
                cuts = quantiles(round_trips(server.port, {**body, "stream": stream}, args.hits), n=1000)
                figures = " | ".join(f"{cuts[place]:.3f} ms" for place in (499, 989, 998))
                stolen, spent = (now - then for now, then in zip(cpu_ticks(), before, strict=True))
                figures += f" | {stolen / spent:.1%}"
                print(f"| {len(json.dumps(body)):,} bytes | {'streamed' if stream else 'whole'} | {figures} |")


def main() -> None:
    tests = {test.__name__: test for test in (retention, answers, hits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="+", choices=tests)
    parser.add_argument("--prompts", type=Path, required=True, help="a folder with xquad.en.json and xquad.hi.json")
    parser.add_argument("--miser", type=Path, default=Path("build/release/miser"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, default=20, help="questions for `answers`")
    parser.add_argument("--hits", type=int, default=20_000, help="requests for each row of `hits`")
    args = parser.parse_args()
    for name in args.tests:
        tests[name](args)


if __name__ == "__main__":
    main()
