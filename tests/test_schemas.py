"""The grammar of a schema, judged by the JSON Schema test suite, `jsonschema` and Python's `re`."""

import datetime
import ipaddress
import itertools
import json
import re
import uuid
from decimal import Decimal

import jsonschema
import pytest
from small_language_models import byte_tokenizer
from vocabularies import Driver, write_folder


@pytest.fixture(scope="module")
def follow(build_dir, tmp_path_factory):
    """Without a model, a token is a byte."""
    folder = write_folder(tmp_path_factory.mktemp("bytes"), byte_tokenizer(), eos_token="<|end|>")
    return lambda requests, model=folder: Driver(build_dir / "follow_schema").replies(model, requests)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def laid_out(value):
    return json.dumps(value, ensure_ascii=False)


def in_any_order(value):
    if isinstance(value, dict) and len(value) <= 4:
        return [laid_out(dict(members)) for members in itertools.permutations(value.items())]
    return [laid_out(value)]


def check_walks(schema, reply):
    for text in reply["walks"]:
        exact = json.loads(json.dumps(schema), parse_float=Decimal) if "multipleOf" in str(schema) else schema
        value = json.loads(text, parse_float=float if exact is schema else Decimal)
        assert jsonschema.Draft202012Validator(exact).is_valid(value), (schema, text)


def test_each_schema_of_the_suite_is_refused_by_path_or_admits_no_invalid_instance(follow, test_data):
    groups = [
        group for path in sorted((test_data / "json-schema").glob("*.json")) for group in json.loads(path.read_text())
    ]
    requests = [
        {"schema": g["schema"], "texts": [t for case in g["tests"] for t in in_any_order(case["data"])], "walks": 20}
        for g in groups
    ]
    compiled, invalid, valid = 0, 0, []
    for group, reply in zip(groups, follow(requests), strict=True):
        if "error" in reply:
            assert reply["error"].startswith("schema"), reply
            continue
        compiled += 1
        verdicts = iter(reply["accepts"])
        for case in group["tests"]:
            accepted = sum(next(verdicts) for _ in in_any_order(case["data"])) > 0
            assert case["valid"] or not accepted, (group["schema"], case)
            invalid += not case["valid"]
            valid += [accepted] if case["valid"] else []
        if r"\\p{" not in json.dumps(group["schema"]):  # which `re` does not know
            check_walks(group["schema"], reply)
    print(f"{compiled} of {len(groups)} schemas; {invalid} invalid instances; {sum(valid)} of {len(valid)} valid ones")
    assert compiled >= 170


TREE = {
    "$defs": {"node": record(value={"type": "integer"}, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
    "$ref": "#/$defs/node",
}
SCHEMAS = [
    True,
    TREE,
    record(
        name={"type": "string", "minLength": 2, "maxLength": 30},
        id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
    ),
    record(tags={"type": "array", "items": {"enum": ["हाँ", 'a"b', 3, None, {"a": [1]}]}, "minItems": 2, "maxItems": 4}),
    {"type": "string", "pattern": "^(ab|[α-ω😀-😏]c)*$", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^.{3,40}$"},
    {"type": "string", "pattern": r'^["\\\n\u0001é]+$', "maxLength": 4},
    {
        "properties": {"a": {"const": 1}, "b": False, "ab": {}},
        "additionalProperties": {"type": "null"},
        "minProperties": 2,
        "maxProperties": 3,
    },
    {"patternProperties": {"^a": {"type": "integer"}, "b$": {"type": "null"}}, "propertyNames": {"maxLength": 3}},
    {
        "prefixItems": [{"type": "boolean"}, {"type": "null"}],
        "items": {"type": "number", "minimum": 0},
        "minItems": 1,
        "maxItems": 3,
    },
    {
        "oneOf": [
            record(kind={"const": "cat"}, lives={"type": "integer"}),
            record(kind={"const": "dog"}),
            {"type": "null"},
        ]
    },
    {
        "allOf": [
            {"properties": {"a": {"minimum": 3}}},
            {"properties": {"a": {"type": "integer", "maximum": 5}}, "required": ["a"]},
        ]
    },
]


def test_masks_over_a_real_vocabulary_are_exact_and_lead_only_to_valid_values(follow, smollm):
    replies = follow([{"schema": schema, "walks": 12, "audit": True} for schema in SCHEMAS], smollm)
    for schema, reply in zip(SCHEMAS, replies, strict=True):
        assert len(reply["walks"]) >= 6, (schema, reply)
        check_walks(schema, reply)


def test_byte_by_byte_a_string_is_always_whole_unicode(follow):
    schemas = [{"type": "string", "maxLength": 3}, *SCHEMAS]
    for schema, reply in zip(schemas, follow([{"schema": schema, "walks": 300} for schema in schemas]), strict=True):
        check_walks(schema, reply)
        for text in reply["walks"]:
            laid_out(json.loads(text)).encode()  # fails on half a surrogate pair
    (reply,) = follow(
        [
            {
                "schema": {"type": "string", "maxLength": 1},
                "texts": [r'"\ud83d\ude00"', r'"\ud83d"', r'"\ude00"', r'"\u0027"'],
            }
        ]
    )
    assert reply["accepts"] == [True, False, False, True]


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_is_admitted_exactly_if_it_is_within_its_bounds(follow, kind):
    texts = [str(n) for n in range(-130, 131)] + [
        f"{n / 100:.{digits}f}" for n in range(-260, 261) for digits in (1, 2) if kind == "number"
    ]
    texts = [text for text in texts if not re.fullmatch(r"-0\.0*", text)]
    bounds = [-100, -12, -1.5, -0.05, 0, 0.5, 1.25, 9, 10, 99.5]
    schemas = [
        {"type": kind, low: a, high: b}
        for a, b in itertools.combinations(bounds, 2)
        for low, high in (("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum"))
    ]
    schemas += [{"type": kind, "multipleOf": step, "minimum": -100} for step in (7, 0.25, 1.5)]
    for schema, reply in zip(
        schemas, follow([{"schema": s, "texts": texts, "walks": 5} for s in schemas]), strict=True
    ):
        validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Decimal))
        expected = [validator.is_valid(json.loads(text, parse_float=Decimal)) for text in texts]
        for text, found, valid in zip(texts, reply.get("accepts", [False] * len(texts)), expected, strict=True):
            is_padded = "multipleOf" in schema and re.search(r"\.\d*0$", text)  # past the divisor's own decimals
            assert found == valid or (is_padded and valid), (schema, text)


def test_a_pattern_matches_what_re_finds(follow):
    patterns = [
        "ab",
        "^a|b$",
        "^(a|bc)*$",
        r"^\d{2,3}-?$",
        "^[^a-b]+$",
        "a.c",
        "^(?:a?b){2}c*?$",
        r"^[\w-]\s?\W$",
        "^$",
        "^a{2,}",
        "(^a|c)b",
        r"\x61\u0062",
    ]
    words = ["".join(letters) for length in range(5) for letters in itertools.product("abc1- ", repeat=length)]
    replies = follow([{"schema": {"pattern": pattern}, "texts": list(map(laid_out, words))} for pattern in patterns])
    for pattern, reply in zip(patterns, replies, strict=True):
        assert reply["accepts"] == [bool(re.search(pattern, word)) for word in words], pattern


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        ("time", datetime.time.fromisoformat, "23:59:01.5+05:30"),
        ("date-time", datetime.datetime.fromisoformat, "2025-12-31T00:00:00Z"),
        ("ipv4", ipaddress.IPv4Address, "192.0.2.255"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::1"),
        ("uuid", uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        ("email", lambda text: text.index("@"), "first.last+tag@mail.example"),
        ("hostname", lambda text: text.encode("idna"), "a-b.example"),
        ("uri", lambda text: text.index(":"), "https://a.example:8080/b%20c/?d=e#f"),
        ("duration", lambda text: text.index("P"), "P1Y2M3DT4H5M6S"),
    ],
)
def test_a_format_is_what_its_parser_reads(follow, name, parse, example):
    (reply,) = follow([{"schema": {"format": name}, "texts": [laid_out(example), '"2023-02-29"', '""'], "walks": 300}])
    assert reply["accepts"] == [True, name == "hostname", False] and len(reply["walks"]) > 100
    for text in reply["walks"]:
        parse(json.loads(text))


REFUSED = {
    "schema.properties.a.items.uniqueItems is a keyword": record(a={"items": {"uniqueItems": True}}),
    "schema.maxlength is a keyword": {"maxlength": 3},
    'schema.$ref is "#/$defs/missing", which does not exist': {"$ref": "#/$defs/missing"},
    "is outside this schema": {"$ref": "https://schemas.example/a"},
    '"colour", which is no type': {"type": "colour"},
    'schema.format is "phone"': {"format": "phone"},
    "a lookahead": {"pattern": "^(?!a)"},
    "a ( that is never closed": {"pattern": "(a"},
    "too many states": {"pattern": "^(a|b)*a(a|b){40}$"},
    "schema.oneOf has branches": {"oneOf": [{"type": "integer"}, {"minimum": 2}]},
    "schema.minLength must be a whole number": {"minLength": -1},
    "schema admits no value": {"$defs": {"a": record(a={"$ref": "#/$defs/a"})}, "$ref": "#/$defs/a"},
    "schema is too complex": {"allOf": [{"anyOf": [{"minLength": i}, {"maxLength": 99 - i}]} for i in range(40)]},
}


def test_what_cannot_be_enforced_is_refused_with_its_path_and_reason(follow):
    for words, reply in zip(REFUSED, follow([{"schema": schema} for schema in REFUSED.values()]), strict=True):
        assert words in reply.get("error", ""), (words, reply)


def test_large_limits_are_counted_and_not_unrolled(follow):
    schema = {"type": "array", "maxItems": 10**9, "items": {"type": "string", "maxLength": 65536}}
    wide = record(**{f"field{i}": {"enum": [f"value {i} {j}" for j in range(5)]} for i in range(5000)})
    first, second = follow(
        [{"schema": schema, "texts": [laid_out(["x" * n]) for n in (65536, 65537)]}, {"schema": wide}]
    )
    assert first["accepts"] == [True, False] and "error" not in second
