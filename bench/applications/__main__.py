"""Records small real applications with planted faults, and scores `miser isolate` on their traces."""

import argparse
import fnmatch
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from applications import judge, offline
from applications.levers import NotApplicable
from applications.recordings import Recordings
from applications.scenarios import HEALTHY, REAL, Scenario, scenarios
from applications.servers import Programs
from applications.setups import MOCK, Setup
from applications.truth import Truth, export, truth_of

BUILD = Path(__file__).resolve().parents[2] / "build"
SERVERS = [MOCK, *(server for server, _, _ in REAL)]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m applications", description=__doc__)
    parser.add_argument("command", choices=["record", "export", "judge", "apply"])
    parser.add_argument("recordings", type=Path, help="a folder; what it holds is not recorded again")
    parser.add_argument("--part", choices=["development", "held-out", "all"], default="development")
    parser.add_argument("--draw", type=int, default=0, metavar="N", help="another random set of scenarios")
    parser.add_argument("--only", default="*", metavar="GLOB", help="of scenarios' names")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=[MOCK])
    parser.add_argument("--to", type=Path, help="where `export` writes each scenario's traces and truth")
    parser.add_argument("--at-once", type=int, default=12, metavar="N", help="recordings")
    parser.add_argument("--nice", type=int, default=1, metavar="N")
    parser.add_argument("--max-lag", type=float, default=Recordings.max_lag_ms, metavar="MS", help="of a recording")
    parser.add_argument("--gguf", type=Path, help="the real servers' model")
    parser.add_argument("--miser", type=Path, default=BUILD / "release/miser", help="the program that is judged")
    parser.add_argument("--serving-miser", type=Path, default=BUILD / "release/miser", help="the one that serves")
    parser.add_argument("--llama-server", type=Path, default=BUILD / "tools/bin/llama-server")
    parser.add_argument("--ollama", type=Path, default=BUILD / "ollama/bin/ollama")
    given = parser.parse_args()
    if given.command == "export" and not given.to:
        parser.error("export needs --to")
    if given.command in ("record", "apply") and given.servers != [MOCK] and not given.gguf:
        parser.error("real servers need --gguf")
    return given


def is_chosen(scenario: Scenario, given: argparse.Namespace) -> bool:
    in_part = given.part == "all" or scenario.held_out == (given.part == "held-out")
    return in_part and scenario.fault.planted.server in given.servers and fnmatch.fnmatch(scenario.name, given.only)


def record_missing(setups: Iterable[Setup], recordings: Recordings, given: argparse.Namespace) -> None:
    missing = {setup.key: setup for setup in setups if not recordings.measured(setup) or recordings.is_disturbed(setup)}
    if not missing:
        return
    os.nice(given.nice)
    offline.stay_on_loopback()
    from applications.recorder import record  # Judging needs none of the frameworks.

    recordings.folder.mkdir(parents=True, exist_ok=True)
    programs = Programs(given.serving_miser, given.llama_server, given.ollama, given.gguf and given.gguf.resolve())
    record(list(missing.values()), recordings, programs, given.at_once)


def confirmed_truths(chosen: list[Scenario], recordings: Recordings) -> list[Truth]:
    """Prints which scenarios are left out, and why."""
    truths = {scenario.name: truth_of(scenario, recordings) for scenario in chosen}
    confirmed = [truth for truth in truths.values() if truth and truth.confirmed]
    healthy = sum(truth.scenario.kind == HEALTHY for truth in confirmed)
    print(f"{len(confirmed)} of {len(chosen)} scenarios are confirmed by experiment; {healthy} of those are healthy.")
    for scenario in chosen:
        if recordings.is_disturbed(scenario.fault.planted):
            print(f"- {scenario.name} was disturbed by a busy machine; `record` would try it again.")
    for name, truth in truths.items():
        if not truth or truth.removed_ms is None:
            print(f"- {name} is left out: it is not wholly recorded.")
        elif not truth.confirmed:
            figures = f"{truth.planted_ms:.0f} ms with its fault and {truth.removed_ms:.0f} ms without"
            print(f"- {name} is left out: it took {figures}, for {truth.slo}.")
    return confirmed


def report_actions(verdicts: list[judge.Verdict], recordings: Recordings, given: argparse.Namespace) -> None:
    changed = []
    for verdict in verdicts:
        with suppress(NotApplicable):
            changed.append(verdict.changed_setup())
    record_missing(changed, recordings, given)
    print(*judge.outcomes_report([judge.outcome_of(verdict, recordings) for verdict in verdicts]), sep="\n")


def main() -> int:
    given = arguments()
    recordings = Recordings(given.recordings, given.max_lag)
    chosen = [scenario for scenario in scenarios(given.draw) if is_chosen(scenario, given)]
    if given.command == "record":
        # The healthy applications, then the faults, then their removals. Kinds are mixed, since some take more CPU.
        mixed = sorted(chosen, key=lambda scenario: scenario.fault.planted.key)
        record_missing((scenario.setups[step] for step in range(3) for scenario in mixed), recordings, given)
    if given.command == "export":
        given.to.mkdir(parents=True, exist_ok=True)
        for truth in filter(None, (truth_of(scenario, recordings) for scenario in chosen)):
            export(truth, recordings, given.to)
    truths = confirmed_truths(chosen, recordings)
    if truths and given.command in ("judge", "apply"):
        verdicts = [judge.judge(truth, recordings, given.miser) for truth in truths]
        print(*judge.verdicts_report(verdicts), sep="\n", flush=True)
        faulty = [verdict for verdict in verdicts if verdict.truth.scenario.kind != HEALTHY]
        if faulty and given.command == "apply":
            report_actions(faulty, recordings, given)
    return 0 if truths else 1


if __name__ == "__main__":
    sys.exit(main())
