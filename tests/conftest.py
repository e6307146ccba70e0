"""Fixtures shared by the end-to-end tests."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from gateways import Rig

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build_dir() -> Path:
    """The folder with the program and the test drivers."""
    return (ROOT / os.environ.get("MISER_BUILD_DIR", "build/dev")).resolve()


@pytest.fixture(scope="session")
def miser(build_dir: Path) -> Path:
    program = build_dir / "miser"
    if not program.is_file():
        pytest.fail(f"{program} does not exist: build it, or set MISER_BUILD_DIR", pytrace=False)
    return program


@pytest.fixture
def rig(miser: Path, tmp_path: Path) -> Iterator[Rig]:
    with ExitStack() as stack:
        yield Rig(miser, tmp_path, stack)


@pytest.fixture(scope="session")
def test_data() -> Path:
    """Vocabularies and chat templates of other projects, which this repository does not carry."""
    folder = os.environ.get("MISER_TEST_DATA")
    if not folder:
        pytest.skip("MISER_TEST_DATA is not set")
    return (ROOT / folder).resolve(strict=True)


@pytest.fixture(scope="session")
def smollm() -> Path:
    """The snapshot of SmolLM2-135M-Instruct, fetched by the reference client."""
    from huggingface_hub import hf_hub_download

    files = [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    paths = [Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)) for name in files]
    return paths[0].parent
