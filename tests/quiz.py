"""Files of tasks, and endpoints that answer them as a test says."""

import json
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from scripted_endpoint import STREAM, Answer, Script, Visit, event, on_post


def saying(text: str, finish: str = "stop", **delta: str) -> Answer:
    chunk = {"choices": [{"delta": {"content": text, **delta}, "finish_reason": finish}]}
    return Answer([event(chunk), "data: [DONE]\n\n"], headers=STREAM.headers)


def answering(reply: Callable[[int], str | Answer]) -> Script:
    """Replies by the number that ends the last message."""

    def script(visit: Visit) -> Answer:
        answer = reply(int(visit.body["messages"][-1]["content"].split()[-1]))
        return saying(answer) if isinstance(answer, str) else answer

    return on_post(script)


def task_file(path: Path, entries: Iterable[Mapping[str, Any]]) -> Path:
    """Each entry's prompt ends with its index."""
    path.write_text("".join(json.dumps({"prompt": f"Task {i}", **entry}) + "\n" for i, entry in enumerate(entries)))
    return path


def run(miser: Path, *words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [str(miser), *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, env=os.environ | variables)
