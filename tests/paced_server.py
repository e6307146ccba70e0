"""Starts the server with known delays. Its flags are listed at the top of drivers/measure/paced_server.cc."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class PacedServer:
    process: subprocess.Popen[str]
    url: str  # without /v1
    log: Path | None

    def requests(self) -> list[dict[str, Any]]:
        """The requests that have ended, in order of arrival. A line is written just after its reply's last byte."""
        assert self.log, "start the server with log=PATH"
        lines = self.log.read_text().split("\n")[:-1]
        return sorted((json.loads(line) for line in lines), key=lambda request: request["received"])


@contextmanager
def paced_server(build_dir: Path, log: Path | None = None, **flags: float | str) -> Iterator[PacedServer]:
    """For example: `with paced_server(build_dir, first_ms=50, gap_ms=5, slots=2, timings=True) as server`."""
    command = [str(build_dir / "paced_server"), *(["--log", str(log)] if log else [])]
    for name, value in flags.items():
        command += ["--" + name.replace("_", "-"), str(int(value) if isinstance(value, bool) else value)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield PacedServer(process, f"http://127.0.0.1:{int(process.stdout.readline())}", log)
        finally:
            process.kill()
