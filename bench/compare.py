#!/usr/bin/env python3
"""Times miser and its peers in turns on the same GGUF files, and prints a Markdown table.

A cell's ratio is the median over rounds of miser's figure against the best peer's in that round. Run nothing else.
Cases of thousands of tokens take minutes, so after the first round only the peers that came near the best repeat them.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from statistics import median

from engines import LAUNCH, PEAK_MEMORY, Case, Engine, Figures, Miser, OpenVino, ik_llama_cpp, llama_cpp

CASES = (
    "prefill-32,prefill-512,prefill-4096,decode,decode-at-4096,decode-4-streams-at-32,decode-16-streams-at-32,launch"
)

LONG_TOKENS = 2048
NEAR_BEST = 0.8

Round = dict[str, Figures]  # by engine


def is_long(name: str) -> bool:
    return name != LAUNCH and Case.parse(name).prefill + Case.parse(name).depth >= LONG_TOKENS


def cases_for(engine: str, names: list[str], rounds: list[Round]) -> list[str]:
    def came_near(name: str) -> bool:
        speeds = {peer: figures.get(name, 0) for peer, figures in rounds[0].items() if peer != "miser"}
        return speeds[engine] >= NEAR_BEST * max(speeds.values())

    return [name for name in names if engine == "miser" or not rounds or not is_long(name) or came_near(name)]


def saved_rounds(journal: Path, model: Path) -> list[Round]:
    entries = [json.loads(line) for line in journal.read_text().splitlines()] if journal.exists() else []
    return [entry["round"] for entry in entries if entry["file"] == model.name]


def measure(engine: Engine, model: Path, names: list[str], threads: int) -> Figures:
    cases = [Case.parse(name) for name in names if name != LAUNCH]
    figures = engine.speeds(model, cases, threads) if cases else {}
    if LAUNCH in names and (launched := engine.launch(model, threads)):
        figures |= {LAUNCH: launched.seconds, PEAK_MEMORY: launched.peak_bytes}
    return figures


def table_row(model: Path, name: str, rounds: list[Round]) -> str:
    ours = [each["miser"] for each in rounds]
    peers = [{peer: f[name] for peer, f in each.items() if peer != "miser" and name in f} for each in rounds]
    sign, style = (-1, "{:.2f} s") if name == LAUNCH else (1, "{:,.1f}")
    cells = [model.stem, name, style.format(median(figures[name] for figures in ours))]
    if all(peers):
        best = [max(each.items(), key=lambda item: sign * item[1]) for each in peers]
        ratios = [(figures[name] / figure) ** sign for figures, (_, figure) in zip(ours, best, strict=True)]
        winner = Counter(peer for peer, _ in best).most_common(1)[0][0]
        cells += [f"{style.format(median(figure for _, figure in best))} ({winner})", f"{median(ratios):.2f}"]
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
        rounds = saved_rounds(args.journal, model) if args.journal else []
        for index in range(len(rounds), args.rounds):
            # Each round starts with another engine, so that none always follows the same one.
            order = engines[index % len(engines) :] + engines[: index % len(engines)]
            rounds.append({e.name: measure(e, model, cases_for(e.name, names, rounds), args.threads) for e in order})
            entry = json.dumps({"file": model.name, "round": rounds[-1]})
            print(entry, file=sys.stderr, flush=True)
            if args.journal:
                with args.journal.open("a") as journal:
                    print(entry, file=journal)
        print("\n".join(table_row(model, name, rounds) for name in names), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"compare: {error}")
