"""Runs miser with a cap on its memory."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# Of all writable mappings, touched or not. A model's arenas and the threads' stacks take most of a server's.
SERVER_CAP = ["prlimit", f"--data={1536 << 20}"]
COMMAND_CAP = ["prlimit", f"--data={200 << 20}"]


def assert_refused(
    command: Sequence[str | Path], cause: str, text: str = "", env: Mapping[str, str] | None = None
) -> None:
    """Its last line names the cause, which is given without commas."""
    done = subprocess.run(command, capture_output=True, text=True, input=text, env=env, timeout=60)
    said = re.sub(r"/\S+", "", done.stderr.splitlines()[-1])  # a path may hold any number
    assert done.returncode in (1, 2) and cause in said.replace(",", "") and "out of memory" not in said, said[:300]
