"""`miser serve` as a process: its start, settings, resources and end."""

import json
import os
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest
from running_server import CHAT, MODEL, PATIENCE, Reply, chat_body, serving
from tokenizers import Tokenizer, processors

ORIGIN = "https://app.example"
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}{{ signature }}"
)


@pytest.fixture(scope="module")
def with_bos(smollm, tmp_path_factory):
    """The model with a tokenizer that adds a BOS, as those of Llama 3 and Gemma do."""
    folder = tmp_path_factory.mktemp("with-bos")
    for file in smollm.iterdir():
        if file.name != "tokenizer.json":
            (folder / file.name).symlink_to(file)
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    bos = ("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "custom.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def configured(miser, smollm, with_bos, tmp_path_factory):
    """Two models on one core, and no setting of the server at its default."""
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), miser, "serve", f"{MODEL}={with_bos}"]
    command += [f"plain={smollm}", "--chat-template", with_bos / "custom.jinja", "--keep-alive=2", "--max-body=2KiB"]
    command += ["--client-timeout=1", f"--allow-origin={ORIGIN}", "--allow-host=llm.example"]
    with serving(command, tmp_path_factory.mktemp("configured")) as server:
        yield server


@pytest.fixture(scope="module")
def ordinary(miser, smollm, tmp_path_factory):
    with serving([miser, "serve", f"{MODEL}={smollm}"], tmp_path_factory.mktemp("ordinary")) as server:
        yield server


def test_a_template_with_its_own_bos_gets_no_second_one(configured, with_bos):
    expected = Tokenizer.from_file(str(with_bos / "tokenizer.json")).encode("hi there").ids
    assert len(expected) == 3
    chat = configured.chat("hi there", max_tokens=1, logprobs=True)
    for prompt in (expected, "hi there"):
        completion = configured.complete(prompt, max_tokens=1, logprobs=0)
        assert chat.usage.prompt_tokens == completion.usage.prompt_tokens == 3
        assert chat.choices[0].logprobs.content[0].logprob == completion.choices[0].logprobs.token_logprobs[0]
    assert configured.send("/tokenize", {"content": "hi there"}).json["tokens"] == expected[1:]


def test_tools_and_template_variables_reach_the_template(configured):
    tool = {"type": "function", "function": {"name": "weather"}}
    body = chat_body("hi", tools=[tool], chat_template_kwargs={"signature": "!"}, max_tokens=1)
    prompt = configured.send("/apply-template", {**body, "tool_choice": "required"}).json["prompt"]
    assert prompt == f"<|im_start|>{json.dumps(tool)}hi!"
    tokens = configured.send("/tokenize", {"content": prompt}).json["tokens"]
    assert configured.send(CHAT, body).json["usage"]["prompt_tokens"] == len(tokens)


def test_each_model_answers_to_its_name_and_the_first_to_none(configured):
    for asked, name, tokens in ((None, MODEL, 2), (MODEL, MODEL, 2), ("plain", "plain", 1)):
        reply = configured.send("/v1/completions", {"model": asked, "prompt": "hi", "max_tokens": 1}).json
        assert (reply["model"], reply["usage"]["prompt_tokens"]) == (name, tokens)


def test_threads_follow_the_cpus_that_the_process_may_use(configured):
    assert configured.await_log(r"(\d+) threads? \(") == "1"


def test_an_idle_connection_lasts_as_long_as_configured(configured):
    with closing(configured.begin("/health")) as connection:
        assert Reply.read(connection).headers["Keep-Alive"] == "timeout=2"
        time.sleep(0.3)
        asked = time.monotonic()
        connection.request("GET", "/health")
        assert Reply.read(connection).status == 200
        assert connection.sock.recv(1) == b""
        assert 2 <= time.monotonic() - asked < 60


def test_a_long_or_unfinished_body_is_refused(configured):
    with pytest.raises(openai.APIStatusError, match="2048 bytes") as raised:
        configured.chat("a" * 5_000_000)
    assert raised.value.status_code == 413
    assert configured.send(CHAT, b"{", {"Content-Length": "2"}).status == 408


def test_a_listed_origin_may_send_any_header_and_a_listed_host_is_served(configured):
    asking = {"Origin": ORIGIN, "Access-Control-Request-Headers": "authorization, x-stainless-novelty"}
    granted = configured.send(CHAT, headers=asking, method="OPTIONS")
    assert (granted.status, granted.headers["Access-Control-Allow-Origin"]) == (204, ORIGIN)
    assert granted.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-novelty"
    stream = configured.send(CHAT, chat_body(max_tokens=1, stream=True), {"Origin": ORIGIN, "Host": "llm.example"})
    assert stream.chunks and stream.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert configured.send(CHAT, headers={**asking, "Origin": "https://other.example"}, method="OPTIONS").status == 403


def test_an_idle_server_uses_no_cpu(ordinary):
    def cpu_seconds():
        fields = Path(f"/proc/{ordinary.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    ordinary.chat()
    time.sleep(0.3)
    before = cpu_seconds()
    time.sleep(1.5)
    assert cpu_seconds() - before < 0.05


def test_running_out_of_descriptors_is_survived(ordinary):
    pid = ordinary.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{pid}/fd")) + 10, limits[1]))
    try:
        with ExitStack() as idlers:
            for _ in range(15):
                idlers.enter_context(socket.create_connection(("127.0.0.1", ordinary.port)))
            ordinary.await_log("(Too many open files)")
            assert ordinary.send("/health").status == 200
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_preemption_changes_no_token(ordinary, miser, smollm, tmp_path):
    fields = {"n": 2, "max_tokens": 120, "temperature": 1, "seed": 5, "ignore_eos": True, "logprobs": True}
    roomy = [choice.logprobs.content for choice in ordinary.chat(**fields).choices]
    with serving([miser, "serve", f"{MODEL}={smollm}", "--kv-memory=4500KiB", "--no-speculate"], tmp_path) as server:
        # The choices share one page, and each ends with four more.
        assert server.load()["kv_pages"] == 6
        assert [choice.logprobs.content for choice in server.chat(**fields).choices] == roomy
        assert f'miser_preemptions_total{{model="{MODEL}"}} 1\n' in server.send("/metrics").text


def test_a_signal_ends_open_streams_with_an_error(miser, smollm, tmp_path):
    with serving([miser, "serve", f"{MODEL}={smollm}"], tmp_path) as server:
        stream = server.chat(stream=True, max_tokens=None, ignore_eos=True)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(PATIENCE) == 0


def test_while_loading_it_is_live_but_not_ready_and_a_signal_stops_it(miser, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        silent_hub.settimeout(PATIENCE)
        with serving([miser, "serve"], tmp_path, env, ready=False) as server, silent_hub.accept()[0] as asking:
            assert b"HuggingFaceTB/SmolLM2-360M-Instruct" in asking.recv(4096)
            assert (server.send("/health").status, server.send("/health/live").status) == (503, 200)
            assert server.send(CHAT, chat_body()).json["error"]["code"] == "model_loading"
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
    assert "stopped while loading" in server.log.read_text()


def test_a_start_that_cannot_work_ends_with_one_clear_line(miser, smollm, tmp_path):
    def failure(*arguments):
        done = subprocess.run([miser, "serve", *arguments], capture_output=True, text=True, timeout=PATIENCE)
        assert "loaded" not in done.stderr
        return done.returncode, done.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        busy = f"miser: cannot listen on 127.0.0.1 port {port}: Address already in use"
        assert failure(smollm, f"--port={port}") == (1, busy)
    status, line = failure(f"twin={smollm}", f"twin={smollm}", "--port=0")
    assert status == 2 and '"twin"' in line
    status, line = failure(smollm, "--port=0", "--allow-origin=app.example")
    assert status == 2 and '"app.example"' in line
    status, line = failure(tmp_path, "--port=0")
    assert status == 1 and str(tmp_path) in line
