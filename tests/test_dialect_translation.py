"""What /v1/responses and /v1/messages make of tools and history, seen from an upstream that a script plays."""

import base64
import hashlib
import json
import random
from contextlib import ExitStack

import pytest
from gateways import DONE, Rig, piece
from quiz import saying
from running_server import MODEL
from scripted_chat import calling
from scripted_endpoint import STREAM, Answer, event
from test_dialects import check, claude, events_of  # noqa: F401

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
PNG = base64.b64encode(bytes(range(256)) * 8).decode()
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PNG}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": list(tools)}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


class Gateway:
    def __init__(self, rig):
        self.upstream = rig.upstream()
        self.server = rig.edge(self.upstream)

    def ask(self, route, answer=None, status=200, **fields):
        self.upstream.answer = lambda _: answer or saying("Fine.")
        usual = {"input": "Hi"} if route == RESPONSES else {"messages": [user("Hi")], "max_tokens": 9}
        reply = self.server.send(route, usual | fields)
        assert reply.status == status, reply.text
        return events_of(reply) if fields.get("stream") else reply.json

    @property
    def sent(self):
        return self.upstream.posts[-1].body

    @property
    def offered(self):
        return [tool["function"]["name"] for tool in self.sent.get("tools", [])]


@pytest.fixture(scope="module")
def gateway(miser, tmp_path_factory):
    with ExitStack() as stack:
        yield Gateway(Rig(miser, tmp_path_factory.mktemp("gateway"), stack))


@pytest.fixture
def valid(check):  # noqa: F811
    return check


def warned(reply):
    """The fields. The gateway's remarks on the upstream, which states no usage, name none."""
    return [warning.split()[0] for warning in reply.get("warnings", []) if not warning.startswith("the upstream")]


def test_calls_come_back_with_their_name_and_namespace_whatever_collides(gateway, valid):
    long = "n" * 70
    tools = [
        function("find"),
        function("a__find"),
        namespace("a", function("find"), function("b__find")),
        namespace("a__b", function("find")),
        namespace("a.b", function("find")),
        namespace(long, function("find"), function("list")),
    ]
    expected = [(None, "find"), (None, "a__find"), ("a", "find"), ("a", "b__find"), ("a__b", "find"), ("a.b", "find")]
    expected += [(long, "find"), (long, "list")]
    gateway.ask(RESPONSES, tools=tools)
    names = gateway.offered
    assert len(set(names)) == 8 and all(len(name) <= 64 and name.replace("_", "").isalnum() for name in names)
    assert "All of a." in gateway.sent["tools"][2]["function"]["description"]

    reply = gateway.ask(RESPONSES, calling(*((name, {"id": 1}) for name in names)), tools=tools)
    valid(reply, "Response")
    assert [(call.get("namespace"), call["name"]) for call in reply["output"]] == expected
    results = [{"type": "function_call_output", "call_id": f"call_{i}", "output": "x"} for i in range(8)]
    gateway.ask(RESPONSES, tools=tools, input=[user("Hi"), *reply["output"], *results])
    calls = gateway.sent["messages"][1]["tool_calls"]
    assert [(call["id"], call["function"]["name"]) for call in calls] == [(f"call_{i}", names[i]) for i in range(8)]

    for choice, name in (({"name": "find", "namespace": "a.b"}, names[5]), ({"name": "list"}, names[7])):
        gateway.ask(RESPONSES, tools=tools, tool_choice={"type": "function", **choice})
        assert gateway.sent["tool_choice"]["function"]["name"] == name


def test_a_custom_tools_input_streams_as_plain_text(gateway, valid):
    dice = random.Random(1)
    texts = ["".join(dice.choices('a "\\/\n\té😀u\x01', k=dice.randrange(12))) for _ in range(30)]
    cases = [(json.dumps({"input": text}, indent=dice.choice([None, 1])), text) for text in texts]
    cases += [('{"input":"\\ud83d!\\ude00"}', "\ufffd!\ufffd"), ('{"x":1,"input":"late"}', "late"), ("raw", "raw")]
    for arguments, text in cases:
        answer = calling(("ns__patch", arguments), piece=dice.randrange(1, 5))
        events = gateway.ask(RESPONSES, answer, tools=[namespace("ns", PATCH)], stream=True)
        (call,) = events[-1]["response"]["output"]
        assert (call["type"], call["namespace"], call["name"], call["input"]) == (
            "custom_tool_call",
            "ns",
            "patch",
            text,
        )
        assert "".join(e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta") == text
        assert [e["input"] for e in events if e["type"] == "response.custom_tool_call_input.done"] == [text]
    for each in events:
        valid(each, "ResponseStreamEvent")
    result = {"type": "custom_tool_call_output", "call_id": "call_0", "output": "Done."}
    lark = {"format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}}
    reply = gateway.ask(RESPONSES, tools=[namespace("ns", PATCH | lark)], input=[user("Hi"), call, result])
    _, called, answered = gateway.sent["messages"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"input": "raw"}
    assert answered == {"role": "tool", "content": "Done.", "tool_call_id": "call_0"}
    assert warned(reply) == ["tools[0].tools[0].format"]
    assert "start: /.+/" in gateway.sent["tools"][0]["function"]["description"]


def test_a_built_in_tool_is_left_out_unless_it_is_forced(gateway, valid):
    search = {"type": "web_search"}
    reply = gateway.ask(RESPONSES, tools=[search, function("f")], tool_choice="required")
    valid(reply, "Response")
    assert (warned(reply), gateway.offered) == (["tools[0].type"], ["f"])
    gateway.ask(RESPONSES, tools=[search], tool_choice="auto", parallel_tool_calls=True)
    assert not {"tools", "tool_choice", "parallel_tool_calls"} & gateway.sent.keys()
    only = {"type": "allowed_tools", "mode": "required", "tools": [search]}
    for tools, choice in (([search], "required"), ([search, function("f")], search), ([function("f")], only)):
        assert gateway.ask(RESPONSES, status=400, tools=tools, tool_choice=choice)["error"]["param"] == "tool_choice"

    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "f", "input_schema": SCHEMA}]
    assert (warned(gateway.ask(MESSAGES, tools=tools)), gateway.offered) == (["tools[0].type"], ["f"])
    for some, choice in ((tools[:1], {"type": "any"}), (tools, {"type": "tool", "name": "web_search"})):
        assert gateway.ask(MESSAGES, status=400, tools=some, tool_choice=choice)["error"]["param"] == "tool_choice"


def test_a_clients_tool_search_loads_deferred_tools(gateway, valid):
    hidden = namespace("crm", function("find", defer_loading=True))
    gateway.ask(RESPONSES, tools=[{"type": "tool_search"}, hidden])
    assert gateway.offered == ["crm__find"]
    tools = [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}, hidden]
    reply = gateway.ask(RESPONSES, calling(("tool_search", {"id": 1})), tools=tools)
    valid(reply, "Response")
    (call,) = reply["output"]
    assert (gateway.offered, call["type"], call["arguments"]) == (["tool_search"], "tool_search_call", {"id": 1})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [hidden]}
    gateway.ask(RESPONSES, tools=tools, input=[user("Hi"), call, found])
    assert gateway.offered == ["tool_search", "crm__find"]
    assert [message["role"] for message in gateway.sent["messages"]] == ["user", "assistant", "tool"]


def sample(schema, components):
    """A value with the members that the schema requires."""
    if "$ref" in schema:
        return sample(components[schema["$ref"].split("/")[-1]], components)
    if options := schema.get("oneOf") or schema.get("anyOf"):
        return sample(options[0], components)
    if "enum" in schema:
        return schema["enum"][0]
    if "properties" in schema:
        keys = [key for key in schema["properties"] if key in schema.get("required", [])]
        return {key: sample(schema["properties"][key], components) for key in keys}
    if schema.get("type") == "array":
        return [sample(schema["items"], components)]
    return {"integer": 1, "number": 1, "boolean": True, "object": {}}.get(schema.get("type"), "x")


def test_no_kind_of_item_in_the_spec_blocks_a_conversation(gateway, test_data):
    components = json.loads((test_data / "specs/openai.json").read_text())["components"]["schemas"]
    kinds = components["Item"]["oneOf"] + components["InputItem"]["oneOf"]
    items = [sample(kind, components) for kind in kinds if "ItemReference" not in kind["$ref"]]
    assert len(items) > 30
    for history in (*([item] for item in items), items, [{"type": "of_next_year", "encrypted_content": PNG}]):
        reply = gateway.ask(RESPONSES, input=[user("Hi"), *history, user("Go on")])
        assert gateway.sent["messages"][-1] == user("Go on") and PNG not in json.dumps(gateway.sent)
        assert len(gateway.sent["messages"]) > 2 or warned(reply) or gateway.offered, history
        gateway.ask(RESPONSES, previous_response_id=reply["id"])


def test_what_a_model_cannot_read_leaves_a_placeholder_and_a_warning(gateway):
    note = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,NDcxMQ=="}
    history = [
        user([IMAGE, note, {"type": "input_file", "file_id": "file_1"}]),
        {"type": "reasoning", "summary": [], "encrypted_content": PNG},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "rivers"}},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": '{"broken'},
        assistant("Looking."),
        {"type": "function_call_output", "call_id": "c", "output": [IMAGE]},
        user("Go on"),
    ]
    reply = gateway.ask(RESPONSES, input=history)
    assert [message["content"] for message in gateway.sent["messages"]] == [
        "[image omitted]\n<document>\nfilename: a.txt\n4711\n</document>\n[file omitted]",
        '[web_search_call: {"action":{"type":"search","query":"rivers"}}]\nLooking.',
        "[image omitted]",
        "Go on",
    ]
    assert warned(reply) == [
        "encrypted_content",
        "input[0].content[0].type",
        "input[0].content[2].type",
        "input[2].type",
        "input[5].output[0].type",
    ]

    found = [{"type": "web_search_result", "title": "Nile", "encrypted_content": PNG}]
    blocks = [
        {"type": "redacted_thinking", "data": PNG},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "rivers"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
        {"type": "tool_use", "id": "c", "name": "look", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [PICTURE, PDF]}
    reply = gateway.ask(MESSAGES, messages=[user([PICTURE, PDF]), assistant(blocks), user([result])])
    asked, called, answered = (message["content"] for message in gateway.sent["messages"])
    assert asked == answered == "[image omitted]\n[PDF omitted]"
    assert "rivers" in called and "Nile" in called and PNG not in called and len(warned(reply)) == 7


def test_an_upstream_gets_the_image_of_the_newest_question(gateway):
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": IMAGE["image_url"]}}]
    gateway.ask(RESPONSES, input=[user([{"type": "input_text", "text": "What?"}, IMAGE])])
    assert gateway.sent["messages"] == [user(parts)]
    gateway.ask(MESSAGES, messages=[user([parts[0], PICTURE])])
    assert gateway.sent["messages"] == [user(parts)]


def test_a_messages_conversation_decides_which_tools_are_offered(gateway):
    search, first, second = ({"name": name, "input_schema": SCHEMA} for name in ("search", "first", "second"))
    tools = [search, first | {"defer_loading": True}, second | {"defer_loading": True}]
    gateway.ask(MESSAGES, tools=tools)
    assert gateway.offered == ["search"]
    gateway.ask(MESSAGES, tools=[{"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}, *tools])
    assert gateway.offered == ["search", "first", "second"]
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "second"}]}
    history = [user("Hi"), assistant([{"type": "tool_use", "id": "c", "name": "search", "input": {}}]), user([found])]
    gateway.ask(MESSAGES, tools=tools, messages=history)
    assert (gateway.offered, gateway.sent["messages"][-1]["content"]) == (["search", "second"], "second")
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "first"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    gateway.ask(MESSAGES, tools=tools, messages=[*history, {"role": "system", "content": changes}])
    assert gateway.offered == ["first", "second"]


def test_a_system_turn_stays_in_place_until_it_is_cleared(gateway):
    history = [user("Hi"), {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}]
    gateway.ask(MESSAGES, messages=history)
    assert gateway.sent["messages"] == [user("Hi"), {"role": "system", "content": "Be brief."}]
    gateway.ask(MESSAGES, messages=[*history, assistant("Yes"), user("More")])
    assert gateway.sent["messages"] == [user("Hi"), assistant("Yes"), user("More")]


def test_a_schema_keeps_its_name_description_and_strictness(gateway):
    named = {"name": "ticket", "description": "One ticket.", "schema": SCHEMA}
    for strict in (True, False):
        gateway.ask(RESPONSES, text={"format": {"type": "json_schema", "strict": strict, **named}})
        assert gateway.sent["response_format"]["json_schema"] == named | {"strict": strict}
    gateway.ask(MESSAGES, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert gateway.sent["response_format"]["json_schema"] == {"name": "response", "schema": SCHEMA, "strict": True}


def test_an_upstream_gets_no_field_of_the_other_apis(gateway):
    chat = {"model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens"}
    reply = gateway.ask(
        RESPONSES,
        store=True,
        background=True,
        include=["reasoning.encrypted_content", "file_search_call.results"],
        reasoning={"summary": "detailed"},
        client_metadata={"a": "b"},
        max_tool_calls=3,
        metadata={"a": "b"},
        top_logprobs=0,
        context_management=[{"type": "compaction"}],
    )
    assert gateway.sent.keys() <= chat
    assert warned(reply) == ["reasoning.summary", "include[1]", "background", "context_management"]
    hosted = {"container": "c", "mcp_servers": [{}], "context_management": {"edits": []}, "speed": "fast"}
    reply = gateway.ask(MESSAGES, cache_control={"type": "ephemeral"}, stop_sequences=[], **hosted)
    assert gateway.sent.keys() <= chat and warned(reply) == ["cache_control", *hosted]


def test_an_upstream_gets_a_digest_of_a_long_user_id(gateway):
    for given, sent in (("ada", "ada"), ("a" * 150, hashlib.sha256(b"a" * 150).hexdigest())):
        gateway.ask(MESSAGES, metadata={"user_id": given})
        assert gateway.sent["user"] == sent


def test_a_message_with_a_call_ends_in_tool_use_and_keeps_its_id(gateway):
    gateway.upstream.answer = lambda _: calling(("f", ""), finish="stop")
    with claude(gateway.server).messages.stream(model=MODEL, messages=[user("Hi")], max_tokens=9) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].id, message.content[0].input) == ("tool_use", "call_0", {})
    assert gateway.ask(RESPONSES, calling(("f", "")))["output"][0]["arguments"] == "{}"


@pytest.mark.parametrize(("details", "cached"), [({}, None), ({"prompt_tokens_details": {"cached_tokens": 4}}, 4)])
def test_a_message_has_cached_tokens_only_if_the_upstream_states_them(gateway, details, cached):
    usage = event({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 1, **details}})
    gateway.upstream.answer = lambda _: Answer([piece("a", "stop"), usage, DONE], headers=STREAM.headers)
    with claude(gateway.server).messages.stream(model=MODEL, messages=[user("Hi")], max_tokens=9) as stream:
        stated = stream.get_final_message().usage
    assert (stated.input_tokens, stated.cache_read_input_tokens) == (10 - (cached or 0), cached)
