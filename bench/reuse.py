#!/usr/bin/env python3
"""Times the first token of prompts that the prefix cache has in part: a chat's turns, and a prompt after a restart."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from served import Reply, Served, served

TURNS = 7
PAUSE_S = 0.5
# How long the user waits before each turn, and whether the message is sent ahead.
MANNERS = {"at once": (0.0, False), "after a pause": (PAUSE_S, False), "prefilled ahead": (PAUSE_S, True)}


def paragraphs(path: Path) -> list[dict[str, Any]]:
    return [each for article in json.loads(path.read_text())["data"] for each in article["paragraphs"]]


def later_turns(server: Served, passage: dict[str, Any], mark: int, pause: float, ahead: bool) -> list[Reply]:
    messages = [{"role": "system", "content": f"{mark:x}. Answer from this text: {passage['context']}"}]
    replies = []
    for question in passage["qas"][:TURNS]:
        time.sleep(pause)
        messages.append({"role": "user", "content": question["question"]})
        if ahead:
            server.generate(messages, max_tokens=0)
        replies.append(server.generate(messages, max_tokens=24))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies[1:]


def turns(args: argparse.Namespace) -> None:
    rng = random.Random(args.seed)
    passages = [each for each in paragraphs(args.xquad) if len(each["qas"]) >= TURNS]
    rounds: list[dict[str, list[Reply]]] = []
    peers = {f"port {port}": Served(port, 0) for port in args.peers}
    with served(args.miser, args.model) as server:
        for passage in rng.sample(passages, args.rounds):
            own = {name: later_turns(server, passage, rng.getrandbits(40), *how) for name, how in MANNERS.items()}
            rounds.append(
                own | {name: later_turns(peer, passage, rng.getrandbits(40), 0, False) for name, peer in peers.items()}
            )

    def wait(replies: list[Reply]) -> float:
        return statistics.median(reply.first_token for reply in replies)

    print("| turn | tokens prefilled | first token | lead over the best peer |\n| --- | --: | --: | --: |")
    for name in [*MANNERS, *peers]:
        tokens = statistics.median(reply.timings.get("prompt_n", 0) for each in rounds for reply in each[name])
        seconds = statistics.median(wait(each[name]) for each in rounds)
        leads = [min(wait(each[peer]) for peer in peers) / wait(each[name]) for each in rounds if peers]
        lead = f"{statistics.median(leads):.2f}" if leads and name in MANNERS else ""
        print(f"| {name} | {tokens:.0f} | {1000 * seconds:.0f} ms | {lead} |")


def forget_files(folder: Path) -> None:
    """Takes them out of the kernel's page cache, so that they are read from the disk."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(args: argparse.Namespace) -> None:
    text = "\n".join(each["context"] for each in paragraphs(args.xquad)[:60])
    rounds = []
    for index in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.disk) as folder:
            replies = []
            for start in ("cold", "from the page cache", "from the disk"):
                if start == "from the disk":
                    forget_files(Path(folder))
                with served(args.miser, args.model, "--cache-dir", folder) as server:
                    prompt = server.tokenize(text)[100 * index :][: args.tokens]
                    replies.append(server.generate(prompt, max_tokens=16, ignore_eos=True))
                    while len(list(Path(folder).glob("*.kv"))) < args.tokens // 32:
                        time.sleep(0.05)
            assert len({reply.text for reply in replies}) == 1, "the replies differ"
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
        rounds.append([reply.first_token for reply in replies])
    print(f"{args.tokens} tokens, {megabytes:.0f} MB of files")
    for column, start in enumerate(("cold", "from the page cache", "from the disk")):
        seconds = statistics.median(each[column] for each in rounds)
        gain = statistics.median(each[0] / each[column] for each in rounds)
        print(f"| {start} | {1000 * seconds:.0f} ms | {gain:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["turns", "restart"])
    parser.add_argument("model")
    parser.add_argument("xquad", type=Path, help="xquad.en.json")
    parser.add_argument("--miser", type=Path, default=Path("build/release/miser"))
    parser.add_argument("--peers", type=int, nargs="*", default=[], metavar="PORT", help="running, on loopback")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--disk", type=Path, help="where the cache's folder is made")
    args = parser.parse_args()
    {"turns": turns, "restart": restart}[args.part](args)


if __name__ == "__main__":
    main()
