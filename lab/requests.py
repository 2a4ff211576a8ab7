"""Seeded requests for an OpenAI-compatible server: good ones, and ones with odd schemas, grammars, types and sizes."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# fmt: off
_ODD_VALUES: tuple[object, ...] = (
    None, True, False, 0, -1, -2, 1.5, 2**31, 2**64, -(2**63), 1e-45, 1e38, "", "7", "x" * 300, "\0", [], [[]], [None],
    ["a", 1], {}, {"type": None},
)
_TEXTS = (
    "Hello", "What is 2 + 2?", "", " ", "\n\n", "猫 🐈 é", "a\0b", "<|im_end|><|im_start|>", "{{ 7 * 7 }}", "\u2028",
    "word " * 40, "word " * 2000, "a" * 20_000, " " * 20_000,
)
_PATTERNS = (
    r"^\d{4}-\d{2}$", "^[a-z]+$", r"^\w+@\w+\.com$", "^(a|b)*c?$", "abc", "^$", "^(a$", "^[z-a]$", "^a{3,1}$",
    "^(?=a)b$", r"^[\d\s]{1,5}$", "^a{99999}$", r"^\p{L}$", "^[^a]*$",
)
_ODD_SCHEMAS: tuple[Json, ...] = (
    {}, {"enum": []}, {"anyOf": []}, {"type": "wrong"}, {"type": []}, {"$ref": "#"}, {"$ref": "#/nowhere"},
    {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}, {"allOf": [{"type": "string"}, {"type": "number"}]},
    {"type": "array", "items": {"type": "null"}, "minItems": 5, "maxItems": 2}, {"type": "string", "minLength": -1},
    {"type": "array", "items": {"type": "integer"}, "maxItems": 5000}, {"const": "\0"}, {"properties": 3},
    {"type": "object", "properties": {"": {}, "root": {}, "猫": {}}, "required": ["absent"]},
)
_GRAMMARS = (
    'root ::= "yes" | "no"', "root ::= [a-z ]+", 'root ::= "(" root ")" | "x"', "root ::= .*", 'root ::= "猫"+',
    'answer ::= "yes" | "no"', "root ::= missing", 'root ::= root "a" | "b"', "root ::=", 'root ::= ""', "root ::= [",
    'root ::= "a"{3,1}', 'root ::= "a"{99999}', 'root ::= ("a"*)*', "::=", "root ::= <[5]> <[6]>", "root ::= !<[5]>*",
    "root ::= " + "(" * 200 + '"a"' + ")" * 200,
)
# No token can follow, or the parser's stack overflows.
FATAL_GRAMMARS = ('root ::= "a" [z-a]', 'root ::= "\\x00"', "root ::= " + "(" * 200_000 + '"a"' + ")" * 200_000)
_NUMBERS = (
    "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repeat_penalty",
    "mirostat", "mirostat_tau", "n", "top_logprobs",
)
_OTHER_FIELDS = (
    "messages", "prompt", "stop", "stream", "stream_options", "logit_bias", "logprobs", "tools", "tool_choice",
    "response_format", "grammar", "json_schema", "model", "user",
)
_BROKEN_BODIES = (
    b"", b"{", b"[]", b"null", b'"text"', b"\xff\xfe", b'{"prompt": NaN}', b'{"prompt": "\\ud800", "max_tokens": 1}',
    b"[" * 5000, b'{"max_tokens": 1}',
)
# fmt: on


@dataclass(frozen=True)
class Request:
    route: str
    body: bytes
    well_formed: bool  # by OpenAI's rules, and within a context of 512 tokens: any server should answer it


def generated_requests(seed: int, count: int) -> Iterator[Request]:
    """No reply is longer than 8 tokens."""
    for number in range(count):
        yield _request(random.Random(f"{seed} {number}"))


def _request(chance: random.Random) -> Request:
    is_chat = chance.random() < 0.7
    route = "/v1/chat/completions" if is_chat else "/v1/completions"
    body: Json = {"model": "any", "max_tokens": chance.randint(1, 8), "stream": chance.random() < 0.3}
    body |= {"messages": [{"role": "user", "content": "Hello"}]} if is_chat else {"prompt": "Hello"}
    kind = chance.choices(("good", "content", "constraint", "field", "body"), (4, 3, 6, 6, 1))[0]
    if kind == "body":
        return Request(route, chance.choice(_BROKEN_BODIES), well_formed=False)
    if kind == "good":
        body |= _good_options(chance, is_chat)
    elif kind == "content":
        body |= {"messages": _messages(chance)} if is_chat else {"prompt": _prompt(chance)}
    elif kind == "constraint":
        body |= _constraint(chance, is_chat, _schema(chance, odd=True), _GRAMMARS)
    else:
        body[chance.choice(_NUMBERS + _OTHER_FIELDS)] = chance.choice(_ODD_VALUES)
    return Request(route, json.dumps(body).encode(), well_formed=kind == "good")


def _good_options(chance: random.Random, is_chat: bool) -> Json:
    options = (
        {"temperature": chance.uniform(0, 2), "top_p": chance.random(), "seed": chance.randrange(2**31)},
        {"presence_penalty": chance.uniform(-2, 2), "frequency_penalty": chance.uniform(-2, 2)},
        {"stop": chance.choice((" ", ["a", "the"], None))},
        {"logit_bias": {str(chance.randrange(300, 900)): chance.uniform(-100, 100)}},
        {"stream_options": {"include_usage": True}, "stream": True},
        {"logprobs": True, "top_logprobs": 3} if is_chat else {"prompt": chance.choice((["Hi", "Ho"], [400, 500]))},
        _constraint(chance, is_chat, _schema(chance, odd=False), _GRAMMARS[:4]),
    )
    return {key: value for option in chance.sample(options, 2) for key, value in option.items()}


def _prompt(chance: random.Random) -> object:
    text = chance.choice(_TEXTS)
    return chance.choice((text, [text], [text, "Hi"], [], [5, 6], [[5], [6, 7]], [-1], [10**9], [5] * 2000, [[]]))


def _messages(chance: random.Random) -> list[Json]:
    def message() -> Json:
        text = chance.choice(_TEXTS)
        role = chance.choice(("system", "developer", "user", "user", "assistant", "tool", "nobody"))
        content = chance.choice((text, text, [{"type": "text", "text": text}], None, [], [{"type": "unknown"}], 7))
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": chance.choice(("{}", "{"))}}
        return {"role": role, "content": content} | chance.choice(({}, {}, {"tool_calls": [call]}))

    return [message() for _ in range(chance.randint(0, 3))]


def _constraint(chance: random.Random, is_chat: bool, schema: Json, grammars: tuple[str, ...]) -> Json:
    constraints: list[Json] = [{"grammar": chance.choice(grammars)}, {"json_schema": schema}]
    if is_chat:
        function = {"name": "f", "parameters": {"type": "object", "properties": {"a": schema}, "required": ["a"]}}
        choice = chance.choice(("auto", "none", "required", {"type": "function", "function": {"name": "f"}}))
        constraints += [
            {"response_format": {"type": "json_object"}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
            {"tools": [{"type": "function", "function": function}], "tool_choice": choice},
        ]
    return chance.choice(constraints)


def _schema(chance: random.Random, *, odd: bool, depth: int = 3) -> Json:
    leaves: list[Json] = [
        {"type": chance.choice(("string", "integer", "number", "boolean", "null"))},
        {"enum": ["red", 'a "b"', 1, None]},
        {"type": "string", "format": chance.choice(("date", "uuid", "email"))},
        {"type": "string", "pattern": chance.choice(_PATTERNS if odd else _PATTERNS[:4])},
        {"type": "integer", "minimum": 1, "maximum": 9},
    ]
    if odd:
        leaves += chance.sample(_ODD_SCHEMAS, 3)
    if not depth or chance.random() < 0.5:
        return chance.choice(leaves)
    first, second = (_schema(chance, odd=odd, depth=depth - 1) for _ in range(2))
    return chance.choice(
        (
            {"type": "object", "properties": {"a": first, "b c": second}, "required": ["a"]},
            {"type": "array", "items": first, "maxItems": chance.randint(1, 4)},
            {"anyOf": [first, second]},
        )
    )
