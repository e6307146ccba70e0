"""How often `miser reassess` sees a change between equal runs, and how often it catches a 10% regression.

Every run is `miser measure` over HTTP against a paced server of its own, whose delays are drawn afresh. Usage:

    build/venv/bin/python bench/reassessing.py [--build build/dev] [--pairs 100] [--utilisation 0.6] [--keep FOLDER]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from paced_server import paced_server  # noqa: E402

SLOTS, FIRST_MS, GAP_MS, TOKENS, JITTER = 6, 50, 10, 8, 0.1
SERVICE_MS = FIRST_MS + GAP_MS * (TOKENS - 1)


@dataclass(frozen=True)
class Case:
    """The second run of a pair: factors on the server's delays, and whether it repeats the first with --like."""

    name: str
    prefill: float = 1
    decode: float = 1
    like: bool = True

    @property
    def is_equal(self) -> bool:
        return self.prefill == self.decode == 1


CASES = [
    Case("equal"),
    Case("equal, other prompts and arrivals", like=False),
    Case("10% slower", prefill=1.1, decode=1.1),
    Case("10% slower prefill", prefill=1.1),
    Case("10% slower decode", decode=1.1),
]


def measure(options: argparse.Namespace, case: Case, server_seed: int, flags: list[str], output: Path) -> None:
    with paced_server(
        options.build,
        first_ms=FIRST_MS * case.prefill,
        gap_ms=GAP_MS * case.decode,
        jitter=JITTER,
        slots=SLOTS,
        seed=server_seed,
        timings=not options.no_timings,
    ) as server:
        command = [options.build / "miser", "measure", server.url, *flags, "-o", output]
        subprocess.run(command, check=True, capture_output=True)


def workload(options: argparse.Namespace, seed: int) -> list[str]:
    rate = 1000 * options.utilisation * SLOTS / SERVICE_MS
    return f"--seed {seed} --rate {rate} --requests {options.requests} --max-tokens {TOKENS} --turns 1".split()


def compare_all(options: argparse.Namespace, folder: Path, pair: int) -> dict[Case, dict[str, Any]]:
    """One first run against a second of each case. Only the first --regressions pairs get the slower cases."""
    seed = options.seed + 10 * pair
    before = folder / f"{seed}.json"
    measure(options, CASES[0], seed, workload(options, seed), before)
    results = {}
    for number, case in enumerate(CASES, 1):
        if not case.is_equal and pair >= options.regressions:
            continue
        after = folder / f"{seed}-{number}.json"
        flags = ["--like", str(before)] if case.like else workload(options, seed + 1)
        measure(options, case, seed + number, flags, after)
        command = [options.build / "miser", "reassess", before, after, "--json"]
        results[case] = json.loads(subprocess.run(command, check=False, capture_output=True).stdout)
    return results


def report(results: list[dict[Case, dict[str, Any]]]) -> bool:
    """Prints a table, and says whether at most 5% of equal pairs changed and 90% of the regressions were caught."""
    passed = True
    print("| second run | pairs | no change | worse | better or mixed | commonest changes |")
    print("| --- | --- | --- | --- | --- | --- |")
    for case in CASES:
        documents = [result[case] for result in results if case in result]
        verdicts = Counter(document["verdict"] for document in documents)
        changes = Counter(f"{c['metric']}.{c['statistic']}" for document in documents for c in document["changes"])
        commonest = ", ".join(f"{name} ({count})" for name, count in changes.most_common(3))
        others = verdicts["better"] + verdicts["mixed"]
        cells = [case.name, len(documents), verdicts["no_change"], verdicts["worse"], others, commonest]
        print("| " + " | ".join(map(str, cells)) + " |")
        right, needed = (verdicts["no_change"], 0.95) if case.is_equal else (verdicts["worse"], 0.9)
        passed &= right >= needed * len(documents)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, default=ROOT / "build/dev", help="holds miser and paced_server")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--regressions", type=int, default=20, help="pairs of each slower case")
    parser.add_argument("--requests", type=int, default=100, help="of each run")
    parser.add_argument("--utilisation", type=float, default=0.6, help="of the server's slots")
    parser.add_argument("--no-timings", action="store_true", help="the server states none of its times")
    parser.add_argument("--parallel", type=int, default=12, help="runs at once; they mostly sleep")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="an existing folder for the run files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel) as pool:
        folder = options.keep or Path(scratch)
        results = list(pool.map(lambda pair: compare_all(options, folder, pair), range(options.pairs)))
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
