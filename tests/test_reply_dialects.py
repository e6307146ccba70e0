"""`measure` and the gateway share one reader of replies, so each case here goes through both."""

import json
import subprocess

import pytest
from gateways import DONE, JSON, ask
from running_server import MODEL
from scripted_endpoint import STREAM, Answer, event


def choice(delta=None, finish=None, **members):
    return {"choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish, **members}]}


def text(words):
    return choice({"content": words})


def usage(prompt, completion, **more):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}}


FOUR, STOP = text("four"), choice(finish="stop")
CALL = {"name": "temp", "arguments": '{"town":"X"}'}
TIMINGS = {"timings": {"cache_n": 5, "prompt_n": 4, "predicted_n": 7}}

# Each case has its chunks, and the prompt, output and cached tokens. Without a count there is one for four bytes.
GOOD = {
    "an error that is false": ([FOUR | {"error": False}, STOP], (None, 1, None)),
    "an error that is empty": ([FOUR | {"error": {}}, choice(finish="stop", error="")], (None, 1, None)),
    "zeros after the usage": ([FOUR | usage(9, 7), STOP | usage(0, 0)], (9, 7, None)),
    "input and output tokens": ([FOUR, STOP | {"usage": {"input_tokens": 9, "output_tokens": 7}}], (9, 7, None)),
    "a usage in two parts": (
        [FOUR | {"usage": {"prompt_tokens": 9}}, STOP | {"usage": {"completion_tokens": 7}}],
        (9, 7, None),
    ),
    "cached tokens at the top": ([FOUR, STOP | usage(9, 7, cached_tokens=5)], (9, 7, 5)),
    "only timings": ([FOUR, STOP | TIMINGS], (9, 7, 5)),
    "timings after a usage": ([FOUR, STOP | usage(9, 14) | TIMINGS], (9, 14, 5)),
    "the message beside each delta": (
        [choice({"content": "four"}, message={"content": "four" * count}) for count in (1, 2)] + [STOP],
        (None, 2, None),
    ),
    "text beside the delta": ([choice({"content": "four"}, text="four"), STOP], (None, 1, None)),
    "parts": ([text([{"type": "thinking", "thinking": "hmmm"}, "four", {"text": "four"}]), STOP], (None, 3, None)),
    "a repeated function_call": (
        [choice({"function_call": CALL, "tool_calls": [{"index": 0, "function": CALL}]}), STOP],
        (None, 4, None),
    ),
    "arguments as an object": (
        [choice({"tool_calls": [{"function": CALL | {"arguments": {"town": "X"}}}]}), STOP],
        (None, 4, None),
    ),
    "a custom call": (
        [choice({"tool_calls": [{"custom": {"name": "run", "input": "ls"}}]}), STOP | usage(9, 7)],
        (9, 7, None),
    ),
}

# The chunks after the first token, and what the error says.
BAD = {
    "a finish_reason of failure": ([choice(finish="abort")], "abort"),
    "one in capitals": ([choice(finish="ERROR")], "error"),
    "an error in a choice": ([choice(finish="stop", error={"message": "overheated"})], "overheated"),
    "the type error": ([{"type": "error", "message": "overheated"}, STOP], "overheated"),
    "an error of Groq's": ([STOP | {"x_groq": {"error": "overheated"}}], "overheated"),
    "a detail": ([{"error": {"detail": "overheated"}}], ": overheated"),
}


def stream(chunks, *last):
    return Answer([*map(event, chunks), *last], headers=STREAM.headers)


@pytest.fixture
def through_both(rig):
    """Gives `measure`'s record of a reply, and what the gateway makes of it."""
    upstream = rig.upstream()
    edge = rig.edge(upstream, "--retries=0", "--breaker-failures=100")
    prompts = rig.folder / "prompts.txt"
    prompts.write_text("Hello\n")

    def read(answer):
        # `measure` gives up if its first request fails.
        answers = iter([stream([FOUR, STOP], DONE)])
        upstream.answer = lambda _: next(answers, answer)
        flags = ["--workload", prompts, "--requests=2", "--cold-requests=0", "--keep-text", "--json"]
        command = [rig.miser, "measure", upstream.url, "--model", MODEL, *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["requests"][-1], ask(edge)

    return read


def test_counts_and_output(through_both):
    for name, (chunks, (prompt, output, cached)) in GOOD.items():
        record, reply = through_both(stream(chunks, DONE))
        assert (record["outcome"], reply.status) == ("ok", 200), name
        tokens, stated = record["tokens"], reply.json["usage"]
        assert tokens["output"] == stated["completion_tokens"] == output, name
        assert tokens.get("cached") == reply.json["timings"]["cache_n"] == cached, name
        assert tokens.get("estimated", False) == ("estimates" in reply.text) == (prompt is None), name
        assert prompt is None or tokens["prompt"] == stated["prompt_tokens"] == prompt, name


def test_failures(through_both):
    for name, (chunks, words) in BAD.items():
        record, reply = through_both(stream([FOUR, *chunks], DONE))
        assert (record["outcome"], reply.status) == ("stream", 502), name
        assert words in record["error"].lower() and words in reply.json["error"]["message"], name


def test_endings(through_both):
    record, reply = through_both(stream([choice({"content": "four"}, "null")]))
    assert (record["outcome"], reply.status) == ("truncated", 502)
    for ending in (choice(finish="MAX_TOKENS"), choice(finish="stop", native_finish_reason="max_tokens")):
        record, reply = through_both(stream([FOUR, ending], DONE))
        assert record["finish_reason"] == reply.json["choices"][0]["finish_reason"] == "length"
    # They differ on purpose: the reply can be timed, but a gateway would have to make its finish_reason up.
    record, reply = through_both(stream([FOUR], DONE))
    assert (record["outcome"], reply.status) == ("ok", 502)


def test_half_a_surrogate_pair_in_a_whole_reply(through_both):
    whole = '{"id": "\\ud83d", "choices": [{"message": {"content": "four"}, "finish_reason": "stop"}]}'
    record, reply = through_both(Answer([whole], headers=JSON))
    assert (record["outcome"], reply.json["choices"][0]["message"]["content"]) == ("ok", "four")


def test_each_servers_own_times(through_both):
    for members in (
        {"metrics": {"queue_time_ms": 0.001, "time_to_first_token_ms": 0.002}},
        {"time_info": {"queue_time": 1e-6, "prompt_time": 2e-6}},
    ):
        record, reply = through_both(stream([FOUR, STOP | members], DONE))
        for times, prefill in ((record["server"], "prefill_ms"), (reply.json["timings"], "prompt_ms")):
            assert times[prefill] == pytest.approx(0.002, abs=0.0011) and times["queue_ms"] is not None
