"""Installed outside the checkout, miser needs nothing of it."""

import json
import os
import re
import shutil
import subprocess

import pytest
from conftest import ROOT
from running_server import MODEL, serving
from small_language_models import language_model


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output("cmake", "--install", build_dir, "--prefix", folder)
    return folder


def assert_serves(prefix, tmp_path):
    command = [prefix / "bin/miser", "serve", f"{MODEL}={language_model(tmp_path / 'model')}"]
    with serving(["env", "-i", "-C", tmp_path, *command], tmp_path) as server:
        assert server.chat(ignore_eos=True).usage.completion_tokens == 8
        page = server.send("/").text
        files = re.findall(r'(?:src|href)="([^":#]+\.(?:js|css))"', page)
        assert files and all(server.send("/" + name.lstrip("./")).status == 200 for name in files)
    assert str(ROOT) not in output("ldd", prefix / "bin/miser")
    assert (prefix / "share/doc/miser/docs/api.md").read_text() == (ROOT / "docs/api.md").read_text()


def test_an_installed_miser_serves_a_model_and_its_page(prefix, tmp_path):
    assert_serves(prefix, tmp_path)


@pytest.mark.needs_host
@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="this is not Debian")
def test_the_package_does_too_and_names_its_libraries(build_dir, tmp_path):
    output("cpack", "--config", build_dir / "CPackConfig.cmake", "-B", tmp_path)
    [package] = tmp_path.glob("miser_*.deb")
    depends = output("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ("ca-certificates", "libcurl4", "libsimdjson", "libyaml-cpp"))
    output("dpkg-deb", "--extract", package, tmp_path / "root")
    assert_serves(tmp_path / "root/usr", tmp_path)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["se"], ["serve", "settings"]),
        (["serve", "--no-pre"], ["--no-prefix-cache", "--no-prefill-next-turn"]),
        (["pull", "--"], ["--help", "--json"]),
        (["serve", "--quant", "q4"], ["q4_k", "q4_0"]),
        (["serve", "--device", "="], ["cpu", "cuda"]),
        (["chat", "--kv", "=", "q"], ["q16", "q8"]),
        (["serve", "--config", ""], []),
    ],
)
def test_bash_completes_commands_flags_and_choices(prefix, typed, offered):
    script = (
        '. "$0"; complete -p miser >&2 && COMP_WORDS=(miser "$@") COMP_CWORD=$# && _miser && echo "${COMPREPLY[@]}"'
    )
    assert output("bash", "-c", script, prefix / "share/bash-completion/completions/miser", *typed).split() == offered


def test_the_version_names_a_commit_of_this_checkout_and_the_kernels(miser):
    commit, isa = re.fullmatch(
        r"miser \d+\.\d+\.\d+ \(commit (\w+)(?:-dirty)?, (\S+)\)\n", output(miser, "--version")
    ).groups()
    assert isa == json.loads(output(miser, "doctor", "--json"))["instruction_sets"][0]
    if (ROOT / ".git").exists():
        assert output("git", "cat-file", "-t", commit, cwd=ROOT) == "commit\n"
    else:
        assert commit == "unknown"


def test_doctor_says_what_the_machine_has_and_what_fits(miser):
    cpu = min(os.sched_getaffinity(0))
    found = json.loads(output("taskset", "-c", str(cpu), miser, "doctor", "--json"))
    assert (found["cpus"], found["threads"]) == (1, 1)
    assert 0 < found["available_memory_bytes"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    [model] = [each for each in found["models"] if (each["billion_parameters"], each["type"]) == (8, "q8_0")]
    assert model["weight_bytes"] == 8e9 * 34 / 32
    assert model["most_tokens_per_s"] == pytest.approx(found["ceilings"]["memory_gb_per_s"] / 8.5)
    assert all(
        each["fits"] == (each["weight_bytes"] <= 0.8 * found["available_memory_bytes"]) for each in found["models"]
    )
    assert re.search(r"^0\.135B +257\.5 MiB +[\d.]+/s", output(miser, "doctor"), re.MULTILINE)
