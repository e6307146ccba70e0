"""One conversation through any of the three chat APIs, with its official client."""

import json
from dataclasses import dataclass, field
from typing import Any

import anthropic
from running_server import MODEL, PATIENCE, Server

APIS = ("chat", "responses", "messages")
TOWN = {
    "type": "object",
    "properties": {"town": {"$ref": "#/$defs/town"}},
    "required": ["town"],
    "additionalProperties": False,
    "$defs": {"town": {"type": "string", "enum": ["Oslo", "Bern"]}},
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "temp", "description": "A town's temperature", "parameters": TOWN}},
    {"type": "function", "function": {"name": "now", "description": "The time", "parameters": NOTHING}},
]
ENDINGS = {"tool_calls": "calls", "tool_use": "calls", "max_tokens": "length", "end_turn": "stop"}


@dataclass
class Turn:
    text: str
    reasoning: str
    calls: list[tuple[str, str, Any]]  # id, name, arguments
    ending: str  # "stop", "length" or "calls"
    tokens: int
    prompt_tokens: int

    @property
    def called(self) -> list[tuple[str, Any]]:
        return [(name, arguments) for _, name, arguments in self.calls]


@dataclass
class Conversation:
    """Like most programs, it sends back only the members that its API documents."""

    server: Server
    api: str
    stream: bool = False
    key: str = "none"
    history: list[Any] = field(default_factory=list)
    last: Turn | None = None

    def say(self, text: str, limit: int = 64, prefill: str = "", **asks: Any) -> Turn:
        """`asks` may be `tools`, `schema`, and `choice`, which is "required", "none" or a tool's name."""
        self.history.append({"role": "user", "content": text})
        messages = self.history + ([{"role": "assistant", "content": prefill}] if prefill else [])
        more = {"continue_final_message": True} if prefill and self.api != "messages" else {}
        common = {"model": MODEL, "extra_body": {"temperature": 0, **more}}
        turn: Turn = getattr(self, f"ask_{self.api}")(messages, limit, common, **asks)
        self.last = turn
        return turn

    def answer_calls(self, result: str) -> None:
        assert self.last
        for id, name, arguments in self.last.calls:
            function = {"name": name, "arguments": json.dumps(arguments)}
            items: dict[str, list[Any]] = {
                "chat": [
                    {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
                    {"role": "tool", "tool_call_id": id, "content": result},
                ],
                "responses": [
                    {"type": "function_call", "call_id": id, **function},
                    {"type": "function_call_output", "call_id": id, "output": result},
                ],
                "messages": [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": id, "name": name, "input": arguments}],
                    },
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]},
                ],
            }
            self.history += items[self.api]

    def ask_chat(
        self, messages: Any, limit: int, body: Any, tools: Any = None, choice: str = "", schema: Any = None
    ) -> Turn:
        body |= {"messages": messages, "max_completion_tokens": limit} | ({"tools": tools} if tools else {})
        if choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("required", "none") else named
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        client = self.server.client.with_options(api_key=self.key).chat.completions
        if self.stream:
            with client.stream(**body, stream_options={"include_usage": True}) as stream:
                list(stream)
                reply: Any = stream.current_completion_snapshot
        else:
            reply = client.create(**body)
        message, ending = reply.choices[0].message, reply.choices[0].finish_reason
        calls = [(it.id, it.function.name, json.loads(it.function.arguments)) for it in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", "")
        counts = reply.usage.completion_tokens, reply.usage.prompt_tokens
        return Turn(message.content or "", reasoning, calls, ENDINGS.get(ending, ending), *counts)

    def ask_responses(
        self, messages: Any, limit: int, body: Any, tools: Any = (), choice: str = "", schema: Any = None
    ) -> Turn:
        body |= {"input": messages, "max_output_tokens": limit}
        body["tools"] = [{"type": "function", **tool["function"]} for tool in tools]
        if choice:
            body["tool_choice"] = choice if choice in ("required", "none") else {"type": "function", "name": choice}
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "it", "schema": schema, "strict": True}}
        reply: Any = self.server.client.with_options(api_key=self.key).responses.create(**body, stream=self.stream)
        if self.stream:
            reply = list(reply)[-1].response
        calls = [(it.call_id, it.name, json.loads(it.arguments)) for it in reply.output if it.type == "function_call"]
        reasoning = "".join(
            part.text for it in reply.output if it.type == "reasoning" for part in it.content or it.summary
        )
        ending = "length" if reply.status == "incomplete" else "calls" if calls else "stop"
        return Turn(reply.output_text, reasoning, calls, ending, reply.usage.output_tokens, reply.usage.input_tokens)

    def ask_messages(
        self, messages: Any, limit: int, body: Any, tools: Any = (), choice: str = "", schema: Any = None
    ) -> Turn:
        body |= {"messages": messages, "max_tokens": limit}
        functions = [tool["function"] for tool in tools]
        body["tools"] = [
            {"name": it["name"], "description": it["description"], "input_schema": it["parameters"]} for it in functions
        ]
        if choice:
            words = {"required": {"type": "any"}, "none": {"type": "none"}}
            body["tool_choice"] = words.get(choice, {"type": "tool", "name": choice})
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        url = f"http://127.0.0.1:{self.server.port}"
        with anthropic.Anthropic(base_url=url, api_key=self.key, max_retries=0, timeout=PATIENCE) as client:
            if self.stream:
                with client.messages.stream(**body) as stream:
                    reply: Any = stream.get_final_message()
            else:
                reply = client.messages.create(**body)
        return Turn(
            "".join(it.text for it in reply.content if it.type == "text"),
            "".join(it.thinking for it in reply.content if it.type == "thinking"),
            [(it.id, it.name, it.input) for it in reply.content if it.type == "tool_use"],
            ENDINGS[reply.stop_reason],
            reply.usage.output_tokens,
            reply.usage.input_tokens
            + (reply.usage.cache_read_input_tokens or 0)
            + (reply.usage.cache_creation_input_tokens or 0),
        )
