"""A few seconds of bench/soak.py."""

import json
import subprocess
import sys

from conftest import ROOT
from small_language_models import language_model


def test_a_short_soak_leaves_the_server_as_it_was(miser, tmp_path):
    model = language_model(tmp_path, max_position_embeddings=1024)
    flags = ["--miser", miser, "--seconds=3", "--compare=20", "--kv-memory=1MiB", "--threads=1"]
    done = subprocess.run([sys.executable, ROOT / "bench/soak.py", model, *flags], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (report["problems"], done.returncode) == ([], 0)
    assert report["replies_compared"] > 0 and report["requests"]["bad: 400"] > 0
