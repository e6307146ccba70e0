#!/usr/bin/env python3
"""Times miser and its peers in turns on the same GGUF files, and prints a Markdown table.

A cell's ratio is the median over rounds of miser's figure against the best peer's in that round. Run nothing else.
After a case's first round, only the peers that came near the best repeat it. On a large file, a case of thousands of
tokens takes minutes: it gets --long-rounds, against the peers that won the short single-stream cases.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median, mode

from engines import LAUNCH, PEAK_MEMORY, Case, Engine, Figures, Miser, OpenVino, ik_llama_cpp, is_large, llama_cpp

CASES = "prefill-32,prefill-512,prefill-4096,decode-at-4096,decode,decode-4-streams-at-8,decode-16-streams-at-8,launch"

LONG_TOKENS = 2048
NEAR_BEST = 0.85

Round = dict[str, Figures]  # by engine


def is_long(name: str) -> bool:
    return name != LAUNCH and Case.parse(name).prefill + Case.parse(name).depth >= LONG_TOKENS


def merits(name: str, figures: Round) -> dict[str, float]:
    """Of the engines that ran a case. More is better."""
    return {engine: 1 / f[name] if name == LAUNCH else f[name] for engine, f in figures.items() if name in f}


def peer_merits(name: str, figures: Round) -> dict[str, float]:
    return {engine: merit for engine, merit in merits(name, figures).items() if engine != "miser"}


def best_peers(name: str, rounds: list[Round]) -> list[str]:
    """One for each round in which a peer ran the case."""
    return [max(peers, key=peers.__getitem__) for each in rounds if (peers := peer_merits(name, each))]


def cases_for(engine: str, names: list[str], rounds: list[Round]) -> list[str]:
    def came_near(name: str) -> bool:
        peers = peer_merits(name, rounds[0])
        return engine in peers and peers[engine] >= NEAR_BEST * max(peers.values())

    return [name for name in names if engine == "miser" or not rounds or came_near(name)]


def measure(engine: Engine, model: Path, names: list[str], threads: int) -> Figures:
    cases = [Case.parse(name) for name in names if name != LAUNCH]
    figures = engine.speeds(model, cases, threads) if cases else {}
    if LAUNCH in names and (launched := engine.launch(model, threads)):
        figures |= {LAUNCH: launched.seconds, PEAK_MEMORY: launched.peak_bytes}
    return figures


def take_rounds(
    engines: list[Engine], model: Path, names: list[str], count: int, args: argparse.Namespace
) -> list[Round]:
    key = [model.name, *names]
    lines = args.journal.read_text().splitlines() if args.journal and args.journal.exists() else []
    rounds: list[Round] = [entry["round"] for entry in map(json.loads, lines) if entry["key"] == key]
    for index in range(len(rounds), count if names else 0):
        # Each round starts with another engine, so that none always follows the same one.
        order = engines[index % len(engines) :] + engines[: index % len(engines)]
        rounds.append({e.name: measure(e, model, cases_for(e.name, names, rounds), args.threads) for e in order})
        entry = json.dumps({"key": key, "round": rounds[-1]})
        print(entry, file=sys.stderr, flush=True)
        if args.journal:
            with args.journal.open("a") as journal:
                print(entry, file=journal)
    return rounds


def table_row(model: Path, name: str, rounds: list[Round]) -> str:
    ours = [each["miser"] for each in rounds]
    style = "{:.2f} s" if name == LAUNCH else "{:,.1f}"
    cells = [model.stem, name, style.format(median(figures[name] for figures in ours))]
    if peers := best_peers(name, rounds):
        best = list(zip(rounds, peers, strict=True))
        ratio = median(merits(name, each)["miser"] / merits(name, each)[peer] for each, peer in best)
        cells += [f"{style.format(median(each[peer][name] for each, peer in best))} ({mode(peers)})", f"{ratio:.2f}"]
    else:
        cells += ["", ""]
    if name == LAUNCH:
        extra = max(figures[PEAK_MEMORY] for figures in ours) - model.stat().st_size
        cells.append(f"peak memory: file {extra / 1e6:+.0f} MB")
    else:
        share = median(figures[f"{name}:share"] for figures in ours)
        cells.append(f"{share:.0%} of {'int8' if name.startswith('prefill') else 'memory'}")
    return f"| {' | '.join(cells)} |"


def absolute(path: str) -> Path:
    return Path(path).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=absolute, metavar="GGUF")
    parser.add_argument(
        "--miser", type=absolute, default=Path(__file__).absolute().parent.parent / "build/release/miser"
    )
    parser.add_argument("--llama-cpp", type=absolute, metavar="DIR", help="with llama-bench and llama-batched-bench")
    parser.add_argument("--ik-llama-cpp", type=absolute, metavar="DIR", help="likewise")
    parser.add_argument("--openvino", type=absolute, metavar="PYTHON", help="an interpreter that has openvino-genai")
    parser.add_argument("--cases", default=CASES, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=5, help="of long cases on files over 300 MB")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--journal", type=Path, help="keeps each round; the same command then resumes after them")
    args = parser.parse_args()

    engines: list[Engine] = [Miser(args.miser)]
    engines += llama_cpp(args.llama_cpp) if args.llama_cpp else []
    engines += ik_llama_cpp(args.ik_llama_cpp) if args.ik_llama_cpp else []
    engines += [OpenVino(args.openvino)] if args.openvino else []
    names = args.cases.split(",")

    print("| file | case | miser | best peer | ratio | against the ceiling |\n| --- | --- | --: | --: | --: | --- |")
    for model in args.models:
        slow = [name for name in names if is_large(model) and is_long(name)]
        rounds = take_rounds(engines, model, [name for name in names if name not in slow], args.rounds, args)
        winners = {mode(peers) for name in ("prefill-512", "decode") if (peers := best_peers(name, rounds))}
        finalists = [engine for engine in engines if engine.name in {"miser", *winners} or not winners]
        slow_rounds = take_rounds(finalists, model, slow, args.long_rounds, args)
        print("\n".join(table_row(model, name, slow_rounds if name in slow else rounds) for name in names), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"compare: {error}")
