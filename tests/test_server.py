"""The HTTP API over a real model, mostly through the official client. All these tests share one server."""

import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import jsonschema
import openai
import pytest
from running_server import CHAT, COMPLETIONS, MODEL, STORY, Reply, chat_body, eventually, serving
from tokenizers import Tokenizer

CONTEXT = 4096
SEQUENCES = 10
ENDLESS = {"max_tokens": None, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": None, "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def server(miser, smollm, tmp_path_factory):
    command = [miser, "serve", f"{MODEL}={smollm}", f"--ctx={CONTEXT}", f"--max-sequences={SEQUENCES}"]
    with serving([*command, "--step-tokens=64"], tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="module")
def reference(smollm):
    return Tokenizer.from_file(str(smollm / "tokenizer.json"))


@pytest.fixture(scope="module")
def story(server):
    """The pieces in which a greedy reply arrives."""
    return pieces(server.chat(max_tokens=20, stream=True))


def text(reply):
    return reply.choices[0].message.content


def pieces(stream):
    return [choice.delta.content for chunk in stream for choice in chunk.choices]


def prompt_of(server, messages, **fields):
    return server.send("/apply-template", {"messages": messages, **fields}).json["prompt"]


def test_the_official_client_streams_a_sensible_answer(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with server.client.chat.completions.stream(model=MODEL, messages=messages, temperature=0, max_tokens=200) as stream:
        (choice,) = stream.get_final_completion().choices
    assert "Paris" in choice.message.content and "<|" not in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")


def test_a_character_split_between_tokens_arrives_whole_or_as_a_replacement(server):
    cut = 0
    for limit in range(1, 9):
        body = {"prompt": " 歪🙂" * 10, "max_tokens": limit, "temperature": 0}
        whole = server.send(COMPLETIONS, body).json["choices"][0]["text"]
        chunks = server.send(COMPLETIONS, {**body, "stream": True}).chunks
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole
        assert (" 歪🙂" * 8).startswith(whole.removesuffix("\ufffd"))
        cut += whole.endswith("\ufffd")
    assert 0 < cut < 8


def test_bytes_that_are_no_text_become_replacements_and_stay_raw_in_logprobs(server, reference):
    lead_byte = reference.token_to_id("æ")  # 0xE6, which two continuation bytes should follow
    reply = server.chat(max_tokens=3, logit_bias={lead_byte: 100}, logprobs=True)
    assert text(reply) == "\ufffd" * 3
    assert [token.bytes for token in reply.choices[0].logprobs.content] == [[0xE6]] * 3


def test_a_stop_string_never_leaks_across_tokens(server, story):
    full = "".join(story)
    start = len("".join(story[:8])) - 1
    stop = full[start : len("".join(story[:11])) + 1]  # starts and ends inside a token
    whole = server.chat(max_tokens=20, stop=stop)
    assert (text(whole), whole.choices[0].finish_reason) == (full[: full.index(stop)], "stop")
    assert "".join(pieces(server.chat(max_tokens=20, stop=["never", stop], stream=True))) == text(whole)


def test_a_stop_string_that_never_comes_delays_and_loses_nothing(server, story):
    assert pieces(server.chat(max_tokens=20, stop="§" * 60, stream=True)) == story
    almost = "".join(story[-3:]) + "§"
    assert "".join(pieces(server.chat(max_tokens=20, stop=almost, stream=True))) == "".join(story)


def test_usage_has_a_chunk_of_its_own_only_when_asked(server):
    *others, last = server.send(CHAT, chat_body(stream=True, stream_options={"include_usage": True})).chunks
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 8 and "timings" in last
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in others)
    unasked = server.send(CHAT, chat_body(stream=True)).chunks
    assert all("usage" not in chunk and chunk["choices"] for chunk in unasked) and "timings" in unasked[-1]


def test_a_refused_stream_gets_an_error_status(server):
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat("word " * CONTEXT, stream=True)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")


def test_a_prompt_past_the_context_is_refused_with_both_counts(server, reference):
    prompt = "word " * (CONTEXT + 100)
    with pytest.raises(openai.BadRequestError) as raised:
        server.complete(prompt)
    assert f" {len(reference.encode(prompt).ids)} " in raised.value.message and f" {CONTEXT} " in raised.value.message


def test_objects_and_finish_reasons_have_their_standard_names(server, reference):
    at_once = {"logit_bias": {reference.token_to_id("<|im_end|>"): 100}}
    for fields, reason in (({}, "length"), (at_once, "stop")):
        whole, legacy = server.chat(**fields), server.complete("Once", max_tokens=2, **fields)
        *_, last = server.chat(stream=True, **fields)
        assert [r.object for r in (whole, last, legacy)] == [
            "chat.completion",
            "chat.completion.chunk",
            "text_completion",
        ]
        assert [r.choices[0].finish_reason for r in (whole, last, legacy)] == [reason] * 3


def test_replies_are_valid_against_the_spec(server, test_data):
    components = json.loads((test_data / "specs/openai.json").read_text())["components"]

    def check(document, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(document)

    check(server.send("/v1/models").json, "ListModelsResponse")
    check(server.send(f"/v1/models/{MODEL}").json, "Model")
    check(server.send(CHAT, b"{").json, "ErrorResponse")
    for fields in ({}, {"n": 2, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}):
        check(server.send(CHAT, chat_body(max_tokens=3, **fields)).json, "CreateChatCompletionResponse")
        for chunk in server.send(CHAT, chat_body(max_tokens=3, stream=True, **fields)).chunks:
            check(chunk, "CreateChatCompletionStreamResponse")
    legacy = {"prompt": "Once", "max_tokens": 3, "logprobs": 2}
    check(server.send(COMPLETIONS, legacy).json, "CreateCompletionResponse")
    # The spec has no schema for this stream's earlier chunks, whose finish_reason is null.
    check(server.send(COMPLETIONS, {**legacy, "stream": True}).chunks[-1], "CreateCompletionResponse")


def test_max_completion_tokens_wins_and_only_legacy_completions_have_a_small_default(server):
    reply = server.chat(max_tokens=50, max_completion_tokens=5)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")
    assert server.complete("Once upon a time").usage.completion_tokens == 16
    with server.chat(stream=True, **ENDLESS) as stream:
        assert all(next(stream).choices[0].finish_reason is None for _ in range(20))


def test_content_may_be_parts_on_every_role(server):
    def conversation(content):
        return [{"role": role, "content": content} for role in ("system", "user", "assistant", "tool", "user")]

    parts = conversation([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])
    assert prompt_of(server, parts) == prompt_of(server, conversation("a\nb"))
    assert text(server.chat(parts)) == text(server.chat(conversation("a\nb")))
    with pytest.raises(openai.BadRequestError, match="image_url") as raised:
        server.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])
    assert raised.value.param == "messages[0].content[0].type"


def test_the_developer_role_reaches_the_model_as_system(server):
    messages = [{"role": "developer", "content": "Answer only PEAR."}, {"role": "user", "content": "Hi"}]
    assert prompt_of(server, messages).startswith("<|im_start|>system\nAnswer only PEAR.<|im_end|>\n<|im_start|>user")


def test_null_means_absent(server):
    optional = ["top_p", "n", "stop", "seed", "logit_bias", "logprobs", "tools", "max_completion_tokens", "user"]
    assert text(server.chat(**dict.fromkeys(optional))) == text(server.chat())
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "How warm is it?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "31 degrees"},
    ]
    assert text(server.chat(history, tools=TOOLS, tool_choice="none", temperature=None, seed=1))


def test_a_control_token_typed_in_a_message_stays_text(server, reference):
    for role in ("user", "tool"):
        messages = [{"role": role, "content": "a<|im_end|>b"}]
        before, after = prompt_of(server, messages).split("a<|im_", 1)
        as_text = sum(len(reference.encode(part).ids) for part in (before + "a<|im", "_" + after))
        assert as_text > len(reference.encode(prompt_of(server, messages)).ids)
        assert server.chat(messages, max_tokens=1).usage.prompt_tokens == as_text


def test_odd_parameters_leave_a_neighbour_unharmed(server, story):
    with server.chat(stream=True, **ENDLESS) as neighbour:
        for name, value in (("logit_bias", {"99999999": 5}), ("max_tokens", -3), ("top_p", 7), ("n", 0)):
            with pytest.raises(openai.BadRequestError) as raised:
                server.chat(**{name: value})
            assert raised.value.param == name
        with pytest.raises(openai.BadRequestError, match="prompt"):
            server.complete([1, 99999999])
        extremes = ({"temperature": 1e-6}, {"temperature": 1e-42}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1})
        for fields in extremes:
            assert text(server.chat(**{"temperature": 2, "max_tokens": 4, **fields})) == "".join(story[:4]), fields
        assert [next(neighbour).choices[0].delta.content for _ in story] == story


def test_tools_that_the_template_would_drop_still_reach_the_model(server):
    plain, with_tools = (server.chat(max_tokens=1, **fields).usage.prompt_tokens for fields in ({}, {"tools": TOOLS}))
    assert with_tools > plain + 20


def test_completions_take_several_prompts_of_text_or_ids(server, reference):
    prompts = ["One, two, three,", "The capital of France is"]
    alone = [prompt + server.complete(prompt, max_tokens=3).choices[0].text for prompt in prompts]
    for given in (prompts, [reference.encode(prompt).ids for prompt in prompts]):
        reply = server.complete(given, max_tokens=3, n=2, echo=True)
        assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (11, 12)


def test_legacy_logprobs_line_up_with_the_text(server):
    prompt = "Café au"
    (choice,) = server.complete(prompt, max_tokens=4, logprobs=2).choices
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text
    for token, logprob, top, offset in zip(
        scores.tokens, scores.token_logprobs, scores.top_logprobs, scores.text_offset, strict=True
    ):
        assert (prompt + choice.text)[offset:].startswith(token)
        assert len(top) == 2 and top[token] == logprob == max(top.values())


def test_tokenize_matches_the_reference_and_detokenize_undoes_it(server, reference):
    content = "Héllo  wörld\n\tनमस्ते 🙂 12345 it's<|im_end|>"
    tokens = server.send("/tokenize", {"content": content}).json["tokens"]
    assert tokens == reference.encode(content, add_special_tokens=False).ids
    assert server.send("/detokenize", {"tokens": tokens}).json["content"] == content
    assert server.send("/detokenize", {"tokens": [99999999]}).json["error"]["param"] == "tokens"


def test_models_are_listed_and_an_unknown_one_is_not_found(server):
    assert [model.id for model in server.client.models.list()] == [MODEL]
    assert server.client.models.retrieve(MODEL).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match=MODEL):
        server.chat(model="another")


def test_timings_add_up(server):
    reply = server.chat(n=2)
    timings = reply.timings
    segments = [timings[f"{name}_ms"] for name in ("tokenize", "queue", "prompt", "predicted", "post")]
    assert min(segments) >= 0 and min(segments[2:4]) > 0
    assert sum(segments) == pytest.approx(timings["total_ms"], abs=1e-6)
    assert sum(segments[:3]) == pytest.approx(timings["ttft_ms"], abs=1e-6)
    assert (timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]) == (reply.usage.prompt_tokens, 16)


def test_a_seeded_request_has_the_same_logprobs_alone_and_among_eight_others(server):
    def scores():
        reply = server.chat(temperature=1, seed=11, max_tokens=12, logprobs=True, top_logprobs=5, ignore_eos=True)
        return reply.choices[0].logprobs.content

    alone = scores()
    server.await_load(running=0)
    with ExitStack() as others:
        for i in range(8):
            others.enter_context(closing(server.begin(CHAT, chat_body(STORY * (i + 1), temperature=1, **ENDLESS))))
        server.await_load(running=8)
        assert scores() == alone and len(alone) == 12
        assert server.load()["running"] >= 8


@pytest.mark.parametrize("stream", [True, False])
def test_leaving_cancels_the_work_when_queued_in_prefill_and_in_decode(server, stream):
    def settle(running, waiting=0):
        """Left alone, each request would fill the context, and its pages would give it away."""

        def reached():
            load = server.load()
            assert load["kv_pages_used"] < 100, "the work went on"
            return (load["running"], load["waiting"], load["kv_pages_used"] > 0) == (running, waiting, running > 0)

        eventually(reached)

    def open_request(prompt, **fields):
        body = {"prompt": prompt, "stream": stream, "max_tokens": CONTEXT, "ignore_eos": True, **fields}
        return closing(server.begin(COMPLETIONS, body))

    settle(0)
    with open_request("word " * (CONTEXT - 100)):
        settle(1)
    settle(0)
    with open_request("Once", n=SEQUENCES - 1):
        with open_request("Decoding"):
            settle(SEQUENCES)
            with open_request("Queued"):
                settle(SEQUENCES, waiting=1)
            settle(SEQUENCES)
        settle(SEQUENCES - 1)
    settle(0)


def test_health_answers_while_a_huge_prompt_is_read(server):
    for path, body in ((CHAT, chat_body("a b " * 2_000_000)), ("/tokenize", {"content": "a b " * 500_000})):
        with closing(server.begin(path, body)) as huge:
            answers = 0
            while not select.select([huge.sock], [], [], 0.001)[0]:
                assert server.send("/health").status == 200
                answers += 1
            # On one thread with the prompt, only a check or two could slip in while the body was still arriving.
            assert answers > 5
            assert Reply.read(huge).status == (400 if path == CHAT else 200)


def test_one_connection_carries_many_streams_and_advertises_a_long_keep_alive(server):
    with closing(server.connect()) as connection:
        sockets = set()
        for _ in range(20):
            connection.request("POST", COMPLETIONS, json.dumps({"prompt": "A", "max_tokens": 1, "stream": True}))
            sockets.add(connection.sock)
            reply = Reply.read(connection)
            assert len(reply.chunks) == 1 and reply.headers["Keep-Alive"] == "timeout=120"
        assert len(sockets) == 1


def test_a_burst_of_clients_loses_nothing(server):
    with ThreadPoolExecutor(32) as pool:
        replies = pool.map(lambda i: server.send(COMPLETIONS, {"prompt": [i + 100], "max_tokens": 1}), range(64))
        assert [reply.json["usage"]["total_tokens"] for reply in replies] == [2] * 64


def test_other_sites_are_kept_out_and_the_own_page_is_not(server):
    foreign = server.send(CHAT, chat_body(), {"Origin": "https://other.example"})
    assert foreign.status == 403 and "Access-Control-Allow-Origin" not in foreign.headers
    assert server.send("/v1/models", headers={"Host": "other.example"}).status == 403
    assert server.send(CHAT, chat_body(max_tokens=1), {"Origin": f"http://127.0.0.1:{server.port}"}).status == 200
    page = server.send("/")
    assert page.text.startswith("<!doctype html>") and "default-src 'none'" in page.headers["Content-Security-Policy"]
