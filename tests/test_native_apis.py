"""`miser measure` and the gateway as clients of Messages and Responses. The SDKs' types check the scripted replies."""

import json
import re

import anthropic.types as claude
import jsonschema
import openai.types.responses as responses
import pytest
from chat_apis import APIS, TOOLS, Conversation
from gateways import JSON, ask, said
from pydantic import TypeAdapter
from quiz import run
from running_server import CHAT, MODEL, chat_body, serving
from scripted_endpoint import ENDING, STREAM, WORD, Answer, event
from test_dialects import events_of

NATIVE = ("messages", "responses")
ARGUMENTS = '{"town":"Oslo"}'
MARK = {"cache_control": {"type": "ephemeral"}}


def stream_of(kind, events):
    checked = [TypeAdapter(kind).validate_python(each).to_json(indent=None) for each in events]
    lines = [f"event: {each['type']}\ndata: {text}\n\n" for each, text in zip(events, checked, strict=True)]
    return Answer(lines, headers=STREAM.headers)


def messages_answer(streams):
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, {"thinking": "hm", "signature": "s1g"}),
        ({"type": "text", "text": ""}, {"text": "Hi"}),
        ({"type": "tool_use", "id": "toolu_01AbCdEfGh", "name": "temp", "input": {}}, {"input": json.loads(ARGUMENTS)}),
    ]
    usage = {"input_tokens": 5, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 15, "output_tokens": 1}
    final = {"output_tokens": 30, "output_tokens_details": {"thinking_tokens": 20}}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "content": [], "usage": usage}
    if not streams:
        whole = {"content": [start | rest for start, rest in blocks], "usage": usage | final, "stop_reason": "tool_use"}
        return Answer([claude.Message.model_validate(head | whole).to_json()], headers=JSON)
    events = [{"type": "message_start", "message": head}]
    for index, (start, rest) in enumerate(blocks):
        deltas = [
            {"type": "input_json_delta", "partial_json": ARGUMENTS}
            if key == "input"
            else {"type": f"{key}_delta", key: it}
            for key, it in rest.items()
        ]
        events += [{"type": "content_block_start", "index": index, "content_block": start}]
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    events += [
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": final},
        {"type": "message_stop"},
    ]
    return stream_of(claude.RawMessageStreamEvent, events)


def responses_answer(streams):
    text = {"type": "output_text", "text": "Hi", "annotations": []}
    items = [
        ({"type": "reasoning", "summary": []}, {"summary": [{"type": "summary_text", "text": "hm"}]}),
        ({"type": "message", "role": "assistant", "status": "completed", "content": []}, {"content": [text]}),
        ({"type": "function_call", "call_id": "call_1", "name": "temp", "arguments": ""}, {"arguments": ARGUMENTS}),
    ]
    deltas = [
        {"type": "response.reasoning_summary_text.delta", "delta": "hm", "summary_index": 0},
        {"type": "response.output_text.delta", "delta": "Hi", "content_index": 0, "logprobs": []},
        {"type": "response.function_call_arguments.delta", "delta": ARGUMENTS},
    ]
    head = {"id": "r", "object": "response", "created_at": 1, "model": MODEL, "status": "in_progress", "output": []}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
    usage = {"input_tokens": 100, "output_tokens": 30, "total_tokens": 130}
    usage["input_tokens_details"] = {"cached_tokens": 80, "cache_write_tokens": 15}
    usage["output_tokens_details"] = {"reasoning_tokens": 20}
    whole = head | {"status": "completed", "usage": usage, "output": [{"id": "i"} | a | b for a, b in items]}
    if not streams:
        return Answer([responses.Response.model_validate(whole).to_json()], headers=JSON)
    events = [{"type": "response.created", "response": head}]
    for index, ((start, _), delta) in enumerate(zip(items, deltas, strict=True)):
        events += [
            {"type": "response.output_item.added", "output_index": index, "item": {"id": "i"} | start},
            delta | {"output_index": index, "item_id": "i"},
            {"type": "response.output_item.done", "output_index": index, "item": whole["output"][index]},
        ]
    events += [{"type": "response.completed", "response": whole}]
    return stream_of(responses.ResponseStreamEvent, [it | {"sequence_number": n} for n, it in enumerate(events)])


def provider(rig, api):
    answer = messages_answer if api == "messages" else responses_answer
    return rig.upstream(lambda visit: answer(visit.body["stream"]))


def measured(miser, url, *flags):
    done = run(miser, "measure", url, "--json", "--requests", 2, "--cold-requests", 0, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def server(miser, smollm, tmp_path_factory):
    with serving([miser, "serve", f"{MODEL}={smollm}", "--threads", "1"], tmp_path_factory.mktemp("native")) as started:
        yield started


@pytest.mark.parametrize("api", NATIVE)
@pytest.mark.parametrize(("flags", "chunks"), [([], 4), (["--no-stream"], 1)])
def test_measure_reads_the_sdks_replies(miser, rig, api, flags, chunks):
    upstream = provider(rig, api)
    result = measured(miser, f"{upstream.url}/v1/{api}", "--api-key", "k3y", "--calibration", "1,5,3,450,30", *flags)
    assert result["endpoint"]["api"] == api
    for request, visit in zip(result["requests"], upstream.posts, strict=True):
        assert [request["tokens"][key] for key in ("prompt", "cached", "output", "reasoning")] == [100, 80, 30, 20]
        assert (request["outcome"], len(request["chunks_ms"])) == ("ok", chunks)
        assert re.fullmatch(f"00-{request['trace_id']}-[0-9a-f]{{16}}-01", visit.headers["traceparent"])
        assert (visit.path, visit.headers["Authorization"]) == (f"/v1/{api}", "Bearer k3y")
        assert api != "messages" or (visit.headers["x-api-key"], visit.headers["anthropic-version"]) == (
            "k3y",
            "2023-06-01",
        )
    assert len({request["trace_id"] for request in result["requests"] if len(request["trace_id"]) == 32}) == 2


def test_a_traceparent_of_the_users_own_stays(miser, rig):
    upstream, own = rig.upstream(), f"00-{'1' * 32}-{'2' * 16}-00"
    result = measured(miser, upstream.url, "--calibration", "1,5,3,450,30", "-H", f"traceparent: {own}")
    assert {visit.headers["traceparent"] for visit in upstream.posts} == {own}
    assert not any(request["trace_id"] for request in result["requests"])


def test_an_agents_responses_request_follows_openais_schema(miser, rig, test_data):
    upstream = provider(rig, "responses")
    flags = ["--workload", "agent", "--turns", 2, "--calibration", "1,5,3,450,30", "--api", "responses"]
    measured(miser, upstream.url, *flags)
    components = json.loads((test_data / "specs/openai.json").read_text())["components"]
    body = upstream.posts[-1].body
    assert [item["type"] for item in body["input"][-2:]] == ["function_call", "function_call_output"]
    jsonschema.Draft202012Validator({"$ref": "#/components/schemas/CreateResponse", "components": components}).validate(
        body
    )


def test_miser_counts_the_same_through_each_api(miser, server):
    def counts(api):
        flags = ["--api", api, "--prompt-tokens", 40, "--shared-prefix", 12, "--output-tokens", 3]
        url = f"http://127.0.0.1:{server.port}"
        requests = measured(miser, url, *flags, "--calibration", "1,5,3,450,30")["requests"]
        assert all(request["server"]["prefill_ms"] > 0 and request["finish_reason"] == "length" for request in requests)
        return [(it["tokens"]["prompt"], it["tokens"]["output"], len(it["chunks_ms"])) for it in requests]

    assert counts("messages") == counts("responses") == counts("chat")


@pytest.mark.parametrize("api", NATIVE)
def test_the_gateway_gives_misers_own_answers_through_a_native_upstream(rig, server, api):
    edge = rig.edge(f"{MODEL}=http://127.0.0.1:{server.port}/v1/{api}")
    own = Conversation(server, "chat").say("Name a colour.", 4)
    for client in APIS:
        assert Conversation(edge, client, stream=True).say("Name a colour.", 4) == own


@pytest.mark.parametrize("api", NATIVE)
def test_calls_and_reasoning_pass_through_a_native_upstream(rig, api):
    upstream = provider(rig, api)
    edge = rig.edge(f"{MODEL}={upstream.url}/v1/{api}")
    for client in APIS:
        talk = Conversation(edge, client, stream=client != "chat")
        turn = talk.say("Warm?", tools=TOOLS)
        assert (turn.reasoning, turn.text, turn.called) == ("hm", "Hi", [("temp", {"town": "Oslo"})])
        assert (turn.ending, turn.prompt_tokens, turn.tokens) == ("calls", 100, 30)
        talk.answer_calls("5")
        talk.say("And?", tools=TOOLS)
        body = upstream.posts[-1].body
        if api == "messages":
            assert body["messages"][1]["content"][0] == {"type": "thinking", "thinking": "hm", "signature": "s1g"}
            assert [block["type"] for block in body["messages"][2]["content"]] == ["tool_result", "text"]
        else:
            assert [item["type"] for item in body["input"][1:]] == ["function_call", "function_call_output", "message"]
    assert {visit.path for visit in upstream.posts} == {f"/v1/{api}"}


@pytest.mark.parametrize("api", NATIVE)
def test_a_native_upstreams_failures_and_gaps_reach_the_client(rig, api):
    upstream = provider(rig, api)
    edge = rig.edge(f"{MODEL}={upstream.url}/v1/{api}", "--retries=0")
    reply = ask(edge, seed=1, min_p=0.1, max_tokens=40)
    assert said(reply) == "Hi" and [re.search(r"\w+$", text)[0] for text in reply.json["warnings"]] == ["min_p", "seed"]
    assert edge.send(CHAT, chat_body("Hello", n=2)).json["error"]["code"] == "unsupported_parameter"
    pieces = list(upstream.answer(upstream.posts[0]).pieces)[:-2]
    failed = {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "oom"}}}
    error = {"type": "error", "error": {"type": "api_error", "message": "oom"}} if api == "messages" else failed
    for more, words in ([], "without an ending"), ([f"data: {json.dumps(error)}\n\n"], "oom"):
        upstream.answer = lambda _, more=more: Answer(pieces + more, headers=STREAM.headers)
        reply = ask(edge)
        assert reply.status == 502 and words in reply.json["error"]["message"]


def block_of(words):
    return {"type": "text", "text": words}


MARKED = {
    "max_tokens": 2000,
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"effort": "low"},
    "system": [block_of("a") | MARK, block_of("b")],
    "tools": [{"name": "temp", "input_schema": {"type": "object"}} | MARK],
    "messages": [
        {"role": "user", "content": [block_of("c"), block_of("d")]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm", "signature": "own"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "t", "name": "temp", "input": {"town": "Oslo"}} | MARK,
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t", "content": "5"} | MARK, block_of("e") | MARK],
        },
    ],
} | MARK


def test_messages_reach_messages_with_their_marks_and_blocks(rig):
    upstream = provider(rig, "messages")
    edge = rig.edge(f"{MODEL}={upstream.url}/v1/messages")
    reply = edge.send("/v1/messages", MARKED).json
    assert upstream.posts[0].body == MARKED | {"model": MODEL, "stream": True} and "warnings" not in reply
    assert [reply["usage"][f"{key}input_tokens"] for key in ("", "cache_read_", "cache_creation_")] == [5, 80, 15]
    assert ask(edge).json["usage"]["prompt_tokens_details"] == {"cached_tokens": 80, "cache_write_tokens": 15}
    pieces = [
        piece.replace('"stop_reason":"tool_use"', '"stop_reason":"pause_turn"')
        for piece in messages_answer(True).pieces
    ]
    upstream.answer = lambda _: Answer(pieces, headers=STREAM.headers)
    assert edge.send("/v1/messages", MARKED).json["stop_reason"] == "pause_turn"


def test_only_messages_get_what_only_messages_have(rig):
    upstream = rig.upstream()
    warnings = rig.edge(upstream).send("/v1/messages", MARKED).json["warnings"]
    body = upstream.posts[0].body
    assert not re.search("miser:|cache_control", json.dumps(body))
    assert [message["content"] for message in body["messages"][:2]] == ["a\nb", "c\nd"]
    assert {"cache_control", "redacted_thinking"} <= {warning.split()[0] for warning in warnings}


@pytest.mark.parametrize("api", ["chat/completions", *NATIVE])
def test_an_upstream_gets_what_a_messages_client_says_of_thinking_and_no_more(rig, api):
    upstream = provider(rig, api) if api in NATIVE else rig.upstream()
    edge = rig.edge(f"{MODEL}={upstream.url}/v1/{api}")
    for fields, effort in (
        ({}, None),
        ({"thinking": {"type": "disabled"}}, "none"),
        ({"output_config": {"effort": "low"}}, "low"),
    ):
        assert edge.send("/v1/messages", chat_body("Hi", max_tokens=20, **fields)).status == 200
        body = upstream.posts[-1].body
        if api == "messages":
            assert {key: body[key] for key in body.keys() & {"thinking", "output_config"}} == fields
        else:
            assert body.get("reasoning", {}).get("effort", body.get("reasoning_effort")) == effort


def phased_items():
    def message(phase, words):
        content = [{"type": "output_text", "text": words, "annotations": [], "logprobs": []}]
        return {"type": "message", "role": "assistant", "status": "completed", "phase": phase, "content": content}

    return [
        {"type": "reasoning", "summary": [], "encrypted_content": "E1"},
        message("commentary", "Lööking."),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}], "encrypted_content": "E2"},
        message("final_answer", "Hi"),
    ]


def phased_answer(streams):
    whole = {"object": "response", "status": "completed", "output": phased_items()}
    if not streams:
        return Answer([json.dumps(whole)], headers=JSON)
    events = []
    for index, item in enumerate(phased_items()):
        key, kind = ("content", "output_text") if item["type"] == "message" else ("summary", "reasoning_summary_text")
        steps = [{"type": "response.output_item.added", "item": item | {key: [], "encrypted_content": "E"}}]
        steps += [{"type": f"response.{kind}.delta", "delta": letter} for part in item[key] for letter in part["text"]]
        events += [
            step | {"output_index": index} for step in [*steps, {"type": "response.output_item.done", "item": item}]
        ]
    return Answer([*map(event, [*events, {"type": "response.completed", "response": whole}])], headers=STREAM.headers)


def test_responses_keep_their_encrypted_reasoning_summaries_and_phases(rig):
    upstream = rig.upstream()
    edge = rig.edge(f"{MODEL}={upstream.url}/v1/responses")
    asked = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "detailed"}, "store": False}
    for upstream_streams, streams in (True, True), (True, False), (False, True):
        upstream.answer = lambda _, it=upstream_streams: phased_answer(it)
        reply = edge.send("/v1/responses", asked | {"input": "Warm?", "stream": streams})
        events = events_of(reply)
        for each in events[:-1]:
            TypeAdapter(responses.ResponseStreamEvent).validate_python(each)
        output = (events[-1]["response"] if streams else reply.json)["output"]
        assert [
            {key: got[key] for key in item} for got, item in zip(output, phased_items(), strict=True)
        ] == phased_items()
        assert asked.items() <= upstream.posts[-1].body.items()
    again = {"input": [{"role": "user", "content": "Warm?"}, *output, {"role": "user", "content": "And?"}]}
    edge.send("/v1/responses", again)
    sent = upstream.posts[-1].body["input"]
    assert sent[1:5:2] == phased_items()[::2] and [item["phase"] for item in sent[2:5:2]] == [
        "commentary",
        "final_answer",
    ]

    refusal = Answer([json.dumps({"error": {"message": "no", "code": "invalid_encrypted_content"}})], 400, JSON)
    upstream.answer = lambda visit: refusal if "E1" in json.dumps(visit.body) else phased_answer(True)
    assert any("refused encrypted_content" in text for text in edge.send("/v1/responses", again).json["warnings"])


@pytest.mark.parametrize("failure", ['error: {"message":"oom"}', '{"error":"oom"}', 'data: {"detail":"oom"}'])
def test_the_gateway_fails_on_an_error_in_any_form(rig, failure):
    edge = rig.edge(rig.upstream(Answer([WORD, f"{failure}\n\n", ENDING], headers=STREAM.headers)), "--retries=0")
    reply = ask(edge)
    assert reply.status == 502 and "oom" in reply.json["error"]["message"]


def test_a_log_of_messages_is_replayed_in_any_api(miser, rig, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps(MARKED))
    native, chat = provider(rig, "messages"), rig.upstream()
    measured(miser, f"{native.url}/v1/messages", "--workload", log, "--salt", "off")
    assert native.posts[0].body == MARKED | {"model": MODEL, "stream": True}
    measured(miser, chat.url, "--workload", log, "--salt", "off")
    body = chat.posts[0].body
    assert not re.search("miser:|cache_control|thinking", json.dumps(body))
    assert body["messages"][2]["tool_calls"][0]["function"] == {"name": "temp", "arguments": ARGUMENTS}


def test_a_request_that_an_api_cannot_hold_fails_in_misers_own_words(miser, rig, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}))
    done = run(miser, "measure", f"{rig.upstream().url}/v1/messages", "--workload", log, "--requests=2", "--json")
    assert done.returncode == 1 and '"input_audio" in this message cannot be sent' in done.stderr
