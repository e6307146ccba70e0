"""/v1/responses and /v1/messages, through their official clients, beside the chat that they stand for."""

import json
from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest
from running_server import CHAT, MODEL, STORY, chat_body, eventually, serving
from test_structured import QUESTION, TOOLS, WEATHER

FUNCTION = TOOLS[0]["function"]
THINKING = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: <think>{# </think> #}"
FOREIGN = {"$ref": "other.json"}  # no one can enforce it
RESULT = "31 degrees and sunny"


class City(pydantic.BaseModel):
    name: Literal["Pune", "Oslo"]


@pytest.fixture(scope="module")
def server(miser, smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving([miser, "serve", f"{MODEL}={smollm}", "--record", folder / "record.jsonl"], folder) as running:
        yield running


@pytest.fixture(scope="module")
def thinker(miser, smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    (folder / "template.jinja").write_text(THINKING)
    with serving(
        [miser, "serve", f"{MODEL}={smollm}", "--chat-template", folder / "template.jinja"], folder
    ) as running:
        yield running


@pytest.fixture(scope="module")
def check(test_data):
    components = json.loads((test_data / "specs/openai.json").read_text())["components"]
    return lambda document, name: jsonschema.Draft202012Validator(
        {"$ref": f"#/components/schemas/{name}", "components": components}
    ).validate(document)


def claude(server):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="none", max_retries=0)


def events_of(reply):
    return [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line.startswith("data: ")]


def after_the_call(server, arguments):
    """What a chat says once it has the tool's result."""
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    history = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": RESULT},
    ]
    return server.chat(history, tools=TOOLS[:1], max_tokens=4)


def test_a_response_says_what_a_chat_says(server):
    chat = server.chat(
        [{"role": "system", "content": "Be a pirate."}, {"role": "user", "content": STORY}], logprobs=True
    )
    fields = {"model": MODEL, "instructions": "Be a pirate.", "temperature": 0, "max_output_tokens": 8}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": STORY}]}]
    whole = server.client.responses.create(input=parts, include=["message.output_text.logprobs"], **fields)
    streamed = "".join(
        e.delta
        for e in server.client.responses.create(input=STORY, stream=True, **fields)
        if e.type.endswith("text.delta")
    )
    assert whole.output_text == streamed == chat.choices[0].message.content
    assert (whole.status, whole.incomplete_details.reason, whole.usage.input_tokens) == (
        "incomplete",
        "max_output_tokens",
        chat.usage.prompt_tokens,
    )
    assert [token.logprob for token in whole.output[0].content[0].logprobs] == [
        token.logprob for token in chat.choices[0].logprobs.content
    ]
    assert isinstance(server.client.responses.parse(model=MODEL, input=STORY, text_format=City).output_parsed, City)


def test_a_responses_tool_call_goes_round(server):
    fields = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
    with server.client.responses.stream(
        input=QUESTION, tool_choice={"type": "function", "name": "get_weather"}, **fields
    ) as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    history = [
        *QUESTION,
        call.model_dump(),
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULT},
    ]
    assert (
        server.client.responses.create(input=history, max_output_tokens=4, **fields).usage.input_tokens
        == after_the_call(server, call.arguments).usage.prompt_tokens
    )


def test_replies_with_reasoning_and_calls_match_the_spec(thinker, check):
    fields = {"thinking_token_budget": 4, "tool_choice": "required", "parallel_tool_calls": False}
    body = {"input": STORY, "tools": [{"type": "function", **FUNCTION}], **fields}
    for each, kinds in (
        (body, ["reasoning", "function_call"]),
        (body | {"tool_choice": "none", "max_output_tokens": 20}, ["reasoning", "message"]),
    ):
        whole = thinker.send("/v1/responses", each | {"temperature": 0}).json
        check(whole, "Response")
        assert [item["type"] for item in whole["output"]] == kinds
        events = events_of(thinker.send("/v1/responses", each | {"stream": True, "temperature": 0}))
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in events:
            check(event, "ResponseStreamEvent")
    chat = chat_body(tools=TOOLS, max_tokens=200, **fields)
    check(thinker.send(CHAT, chat).json, "CreateChatCompletionResponse")
    for chunk in thinker.send(CHAT, chat | {"stream": True}).chunks:
        check(chunk, "CreateChatCompletionStreamResponse")


def test_a_message_says_what_a_chat_says_whatever_the_billing_line(server):
    chat = server.chat(
        [{"role": "system", "content": "Be a pirate."}, {"role": "user", "content": STORY}], max_tokens=20
    )
    text = chat.choices[0].message.content
    system = [{"type": "text", "text": line} for line in ("x-anthropic-billing-header: cch=1234", "Be a pirate.")]
    fields = {"model": MODEL, "system": system, "messages": [{"role": "user", "content": STORY}]}
    assert claude(server).messages.count_tokens(**fields).input_tokens == chat.usage.prompt_tokens
    with claude(server).messages.stream(max_tokens=20, extra_body={"temperature": 0}, **fields) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (text, "max_tokens", 20)
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == chat.usage.prompt_tokens
    stop = text[20:26]
    message = claude(server).messages.create(
        max_tokens=20, stop_sequences=[stop], extra_body={"temperature": 0}, **fields
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        text[: text.index(stop)],
        "stop_sequence",
        stop,
    )
    assert isinstance(claude(server).messages.parse(max_tokens=50, output_format=City, **fields).parsed_output, City)


def test_a_messages_tool_call_goes_round(server):
    fields = {
        "model": MODEL,
        "tools": [{"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": WEATHER}],
    }
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with claude(server).messages.stream(
        messages=QUESTION, tool_choice=choice, max_tokens=100, extra_body={"temperature": 0}, **fields
    ) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "get_weather")
    jsonschema.validate(call.input, WEATHER)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT}]}
    history = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert (
        claude(server).messages.count_tokens(messages=history, **fields).input_tokens
        == after_the_call(server, json.dumps(call.input)).usage.prompt_tokens
    )


def test_a_message_thinks_only_if_asked(thinker):
    fields = {
        "model": MODEL,
        "messages": QUESTION,
        "max_tokens": 20,
        "extra_body": {"temperature": 0, "ignore_eos": True},
    }
    assert [block.type for block in claude(thinker).messages.create(**fields).content] == ["text"]
    with claude(thinker).messages.stream(thinking={"type": "enabled", "budget_tokens": 5}, **fields) as stream:
        thought, text = stream.get_final_message().content
    assert thought.thinking and text.text


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"input": [{"type": "compaction_trigger"}]}, "input[0].type"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "strict": True, "schema": FOREIGN}}},
            "text.format.schema.$ref",
        ),
        (
            "messages",
            {"output_config": {"format": {"type": "json_schema", "schema": FOREIGN}}},
            "output_config.format.schema.$ref",
        ),
        (
            "responses",
            {
                "tools": [
                    {"type": "web_search"},
                    {
                        "type": "namespace",
                        "name": "n",
                        "tools": [{"type": "function", "name": "f", "strict": True, "parameters": FOREIGN}],
                    },
                ]
            },
            "tools[1].tools[0].parameters.$ref",
        ),
        ("responses", {"n": 2}, "n"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        ("messages", {"messages": "hi"}, "messages"),
        (
            "messages",
            {"tools": [{"name": "f", "strict": True, "input_schema": FOREIGN}]},
            "tools[0].input_schema.$ref",
        ),
        ("messages", {"stop_sequences": [3]}, "stop_sequences[0]"),
        ("messages", {"max_tokens": -3}, "max_tokens"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_sent_it(server, route, fields, param):
    reply = server.send(f"/v1/{route}", ({"input": "Hi"} if route == "responses" else chat_body()) | fields)
    assert (reply.status, reply.json["error"]["param"], reply.json.get("type")) == (
        400,
        param,
        None if route == "responses" else "error",
    )


def test_truncation_drops_the_oldest_turns_only_when_they_do_not_fit(miser, smollm, tmp_path):
    turns = [{"role": ("user", "assistant")[i % 2], "content": f"Turn {i}. " + "word " * 20} for i in range(41)]
    with serving([miser, "serve", f"{MODEL}={smollm}", "--ctx", "256"], tmp_path) as small:

        def ask(history, **fields):
            body = {"instructions": "Be brief.", "input": history, "max_output_tokens": 4, "temperature": 0}
            return small.send("/v1/responses", body | fields).json

        assert ask(turns)["error"]["code"] == "context_length_exceeded"
        assert ask(turns[-7:], truncation="auto")["context"]["messages_dropped"] == 0
        cut = ask(turns * 50, truncation="auto")
        same = ask((turns * 50)[cut["context"]["messages_dropped"] :])
        assert cut["output"][0]["content"] == same["output"][0]["content"]
        assert cut["usage"]["input_tokens"] == same["usage"]["input_tokens"]


def test_a_stored_response_is_continued_and_hints_get_a_warning(server):
    fields = {"model": MODEL, "temperature": 0, "max_output_tokens": 8}
    first = server.client.responses.create(input=STORY, text={"verbosity": "low"}, **fields)
    assert [warning.split()[0] for warning in first.warnings] == ["text.verbosity"]
    second = server.client.responses.create(input="Go on.", previous_response_id=first.id, **fields)
    history = [("user", STORY), ("assistant", first.output_text), ("user", "Go on.")]
    chat = server.chat([{"role": role, "content": text} for role, text in history])
    assert (second.output_text, second.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


def test_a_file_is_refused_in_claude_codes_words_unless_it_comes_with_a_tools_result(server):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Read."}, pdf]}
    message = claude(server).messages.create(model=MODEL, messages=[*QUESTION, call, result], max_tokens=1)
    assert "messages[2].content[1].type" in [warning.split()[0] for warning in message.warnings]
    for block, words in ((pdf, "Could not process PDF"), (pdf | {"type": "image"}, "Could not process image")):
        with pytest.raises(anthropic.BadRequestError, match=words):
            claude(server).messages.create(model=MODEL, messages=[{"role": "user", "content": [block]}], max_tokens=1)


def test_a_failure_within_a_stream_reaches_each_client(server):
    endless = {"timeout_ms": 300, "ignore_eos": True}
    with pytest.raises(anthropic.APIStatusError, match="timeout_error"):
        list(
            claude(server).messages.create(
                model=MODEL, messages=QUESTION, max_tokens=8000, stream=True, extra_body=endless
            )
        )
    *_, last = server.client.responses.create(model=MODEL, input=STORY, stream=True, extra_body=endless)
    assert last.type == "response.failed" and "300 ms" in last.response.error.message


def test_they_are_recorded_as_chats(server):
    server.client.responses.create(model=MODEL, input="Record me", max_output_tokens=1)
    lines = (server.log.parent / "record.jsonl").read_text
    entry = json.loads(eventually(lambda: next((line for line in lines().splitlines() if "Record me" in line), None)))
    assert entry["url"] == CHAT and server.send(CHAT, entry["body"]).json["usage"]["completion_tokens"] == 1
