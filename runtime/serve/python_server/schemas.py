"""A JSON schema as a GBNF grammar.

llama-cpp-python's converter fails on common schemas: a quote in an enum, `\\d` in a pattern, a format that it does not
know. As in llama-server, a keyword that no grammar can express is left out, and the rest of the schema still holds.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from runtime.serve.python_server.patterns import literal, pattern_rule, repeated

Schema = dict[str, Any]

_MOST_LISTED_INTEGERS = 1000
_JSON = r"""
space ::= | " " | "\n"{1,2} [ \t]{0,20}
null ::= "null" space
boolean ::= ("true" | "false") space
natural ::= "0" | [1-9] [0-9]{0,15}
integer ::= "-"? natural space
number ::= "-"? natural ("." [0-9]{1,16})? ([eE] [-+]? [0-9]{1,2})? space
char ::= [^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4})
string ::= "\"" char* "\"" space
array ::= "[" space (value ("," space value)*)? "]" space
object ::= "{" space (string ":" space value ("," space string ":" space value)*)? "}" space
value ::= object | array | string | number | boolean | null
"""
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{3})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
}
_TYPE_SHOWN_BY = {"properties": "object", "items": "array", "prefixItems": "array", "pattern": "string"}


def schema_grammar(schema: Schema) -> str:
    """Raise ValueError, LookupError, TypeError or AttributeError for what is no schema, or allows no value."""
    converter = _Converter(schema)
    root = converter.rule(schema)
    rules = (f"rule{number} ::= {body}" for number, body in enumerate(converter.bodies))
    return "\n".join([f"root ::= {root}", *rules, _JSON])


class _Converter:
    def __init__(self, root: Schema) -> None:
        self.bodies: list[str] = []
        self._root = root
        self._names: dict[str, str] = {}  # by the schema's text, so that one which refers to itself has an end

    def rule(self, schema: Schema | bool) -> str:
        """Return the name of a rule for the schema's values."""
        if isinstance(schema, bool):
            return "value"
        key = json.dumps(schema)
        if key not in self._names:
            number = len(self.bodies)
            self._names[key] = self._named("")
            self.bodies[number] = self._body(schema)
        return self._names[key]

    def _named(self, body: str) -> str:
        self.bodies.append(body)
        return f"rule{len(self.bodies) - 1}"

    def _body(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self.rule(self._resolved(schema))
        if "allOf" in schema:
            return self.rule(self._merged(schema))
        if "const" in schema or "enum" in schema:
            return _one_of(schema["enum"] if "enum" in schema else [schema["const"]])
        if alternatives := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(map(self.rule, alternatives))
        kind = schema.get("type") or next((kind for key, kind in _TYPE_SHOWN_BY.items() if key in schema), None)
        if isinstance(kind, list):
            return " | ".join(self.rule(schema | {"type": one}) for one in kind)
        if kind in (None, "number", "boolean", "null"):
            return str(kind or "value")
        bodies = {"object": self._object, "array": self._array, "string": _string, "integer": _integer}
        if kind not in bodies:
            raise ValueError(f"there is no type {kind!r}")
        return bodies[kind](schema)

    def _resolved(self, schema: Schema) -> Schema:
        if "$ref" not in schema:
            return schema
        start, *steps = schema["$ref"].split("/")
        if start != "#":
            raise ValueError("a $ref must point into the same schema")
        target: Any = self._root
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return dict(target)

    def _merged(self, schema: Schema) -> Schema:
        merged = {key: value for key, value in schema.items() if key != "allOf"}
        for part in map(self._resolved, schema["allOf"]):
            properties = merged.get("properties", {}) | part.get("properties", {})
            required = [*merged.get("required", ()), *part.get("required", ())]
            merged |= part
            if properties:
                merged |= {"properties": properties, "required": required}
        return merged

    def _object(self, schema: Schema) -> str:
        """The properties come in the schema's order, with the required ones first."""
        properties, required = schema.get("properties"), schema.get("required", ())
        others = schema.get("additionalProperties", not properties)
        if not properties and others is not False:
            pair = f'string ":" space {self.rule(others)}'
            return f'"{{" space ({pair} ("," space {pair})*)? "}}" space'
        pairs = {name: f'{_one_of([name])} ":" space {self.rule(part)}' for name, part in (properties or {}).items()}
        always = [pair for name, pair in pairs.items() if name in required]
        rest, openings = "", []  # what may follow a property, and each way for the optional ones to come first
        for pair in reversed([pair for name, pair in pairs.items() if name not in required]):
            openings.append(f"{pair} {rest}")
            rest = self._named(f'("," space {pair})? {rest}')
        inside = ' "," space '.join(always) + f" {rest}" if always else f"({' | '.join(['', *openings])})"
        return f'"{{" space {inside} "}}" space'

    def _array(self, schema: Schema) -> str:
        items: Any = schema.get("prefixItems", schema.get("items", True))
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(items, list):
            inside = ' "," space '.join(map(self.rule, items))
        elif most == 0:
            inside = ""
        else:
            item = self.rule(items)
            more = repeated(self._named(f'"," space {item}'), max(least - 1, 0), most and most - 1)
            inside = f"{item} {more}" if least else f"({item} {more})?"
        return f'"[" space {inside} "]" space'


def _one_of(values: Iterable[object]) -> str:
    if texts := [literal(json.dumps(value, ensure_ascii=False)) for value in values]:
        return f"({' | '.join(texts)}) space"
    raise ValueError("an enum is empty")


def _string(schema: Schema) -> str:
    pattern = schema.get("pattern") or _FORMATS.get(schema.get("format", ""))
    inside = pattern and pattern_rule(pattern)
    inside = inside or repeated("char", schema.get("minLength", 0), schema.get("maxLength"))
    return rf'"\"" {inside} "\"" space'


def _integer(schema: Schema) -> str:
    """A short range is listed. Of a long one, only the sign is kept."""
    least = schema["exclusiveMinimum"] + 1 if "exclusiveMinimum" in schema else schema.get("minimum")
    most = schema["exclusiveMaximum"] - 1 if "exclusiveMaximum" in schema else schema.get("maximum")
    if least is not None and most is not None and most - least < _MOST_LISTED_INTEGERS:
        return _one_of(range(math.ceil(least), math.floor(most) + 1))
    return "natural space" if least is not None and least >= 0 else "integer"
