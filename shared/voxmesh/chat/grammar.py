"""The grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
from typing import Any

from voxmesh.chat.markers import split_markup
from voxmesh.chat.reasoning import THINK, Reasoning
from voxmesh.chat.schema_bounds import SchemaBounds
from voxmesh.chat.template import Template
from voxmesh.chat.tools import CLOSE, OPEN, PYTHON_TAG, XML_FUNCTION, CallForm
from voxmesh.core.limits import check_size
from voxmesh.v1.types_pb2 import Options, Tool

MAX_GRAMMAR_CHARACTERS = 4_000_000  # In XML, each parameter holds a copy of its tool's definitions.
# Given free white space, a small model may write nothing else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
TERMINALS = [r"ANY: /(?s:.*)/", r"SPACE: /\s{1,4}/", r"NOT_JSON: /\s*[^{\s](?s:.*)/"]


def needs_grammar(options: Options, call_form: CallForm) -> bool:
    if options.HasField("json_format"):
        return True
    if not options.tools:
        return False
    return call_form == CallForm.PROMPTED or _must_call(options) or any(tool.strict for tool in options.tools)


def _must_call(options: Options) -> bool:
    """Forced tokens decide for themselves how the reply begins."""
    return bool(options.tool_required or options.required_tool) and not options.forced_tokens


class Grammar:
    def __init__(self, options: Options, template: Template, reasoning_mode: Reasoning, bounds: SchemaBounds) -> None:
        self._options = options
        self._template = template
        self._bounds = bounds
        self._num_characters = 0
        self.rules = list(TERMINALS)
        self.fallbacks: dict[str, str] = {}  # what replaces a rule if it cannot be compiled
        answer = self._rule(self._answer())
        start = answer
        if reasoning_mode != Reasoning.NONE:
            form = template.reasoning_form or THINK
            close, *after_close = split_markup(form.close)
            reasoning_block = " ".join([self._text_until(close), *map(self._marker, after_close), "SPACE?"])
            start = f"{reasoning_block} {answer}"
            if reasoning_mode == Reasoning.OPTIONAL:
                opening = f"{self._markup(form.open)} {reasoning_block}"
                start = f"({opening} | {self._markup(form.skip)}) {answer}" if form.skip else f"({opening})? {answer}"
        self.rules.append(f"start: {start}")

    def _rule(self, body: str, attributes: str = "") -> str:
        self._num_characters += len(body)
        check_size(
            "the grammar of the tools and the JSON schema", self._num_characters, MAX_GRAMMAR_CHARACTERS, "characters"
        )
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name

    def _json_rule(self, schema: dict[str, Any], strict: bool = True, fallback_type: str = "object") -> str:
        """Unless it is strict, a schema that cannot be compiled takes any value of `fallback_type`."""
        name = self._rule(_json(self._bounds.apply(schema), lenient=not strict))
        if not strict:
            self.fallbacks[self.rules[-1]] = f"{name}: {_json({'type': fallback_type})}"
        return name

    def _marker(self, marker: str) -> str:
        token = self._template.added_token(marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _markup(self, markup: str) -> str:
        return " ".join(map(self._marker, split_markup(markup)))

    def _text_before(self, marker: str) -> str:
        """Any text that does not spell the marker's token, since the reader would take that for the marker too."""
        if self._template.added_token(marker) is None:
            return "ANY"
        name = f"TEXT_{len(self.rules)}"
        self.rules.append(f"{name}: ANY & ~(ANY {_literal(marker)} ANY)")
        return name

    def _text_until(self, marker: str) -> str:
        if self._template.added_token(marker) is None:
            return self._rule(f"ANY {_literal(marker)}", "[lazy]")
        return f"{self._text_before(marker)} {self._marker(marker)}"

    def _answer(self) -> str:
        options = self._options
        json_rule = None
        if options.HasField("json_format"):
            json_rule = self._json_rule(json.loads(options.json_format.schema or "{}"))
        if not options.tools:
            assert json_rule
            return json_rule
        form = self._template.call_form
        tools = [tool for tool in options.tools if options.required_tool in ("", tool.name)]
        body = self._rule(" | ".join(self._call_body(tool) for tool in tools))
        if form == CallForm.BARE_JSON:
            tag = self._template.added_token(PYTHON_TAG)
            call = body if tag is None else f"<[{tag}]>? {body}"
            return call if _must_call(options) else f"{call} | {json_rule or 'NOT_JSON'}"
        calls = f"{body} {self._marker(CLOSE)}"
        # A model that was not trained to call tools would repeat its call.
        if not (options.single_tool_call or form == CallForm.PROMPTED):
            calls += f" (SPACE? {self._marker(OPEN)} {calls})*"
        if _must_call(options):
            return f"{self._marker(OPEN)} {calls}"
        if json_rule:
            return f"{self._marker(OPEN)} {calls} | {json_rule}"
        return f"{self._text_until(OPEN)} {calls} | {self._text_before(OPEN)}"

    def _call_body(self, tool: Tool) -> str:
        schema = _arguments_schema(tool)
        form = self._template.call_form
        if form == CallForm.XML and (parameters := self._xml_parameters(schema, tool.strict)) is not None:
            opening = f"\n{XML_FUNCTION}{tool.name}>\n"
            return " ".join([_literal(opening), *parameters, _literal("</function>\n")])
        arguments = self._json_rule(schema, tool.strict)
        name = json.dumps(tool.name, ensure_ascii=False)
        if form == CallForm.BARE_JSON:
            return " ".join([_literal(f'{{"name": {name}, "parameters": '), arguments, _literal("}")])
        return " ".join([_literal(f'\n{{"name": {name}, "arguments": '), arguments, _literal("}\n")])

    def _xml_parameters(self, schema: dict[str, Any], strict: bool) -> list[str] | None:
        """Returns None if XML cannot hold the schema exactly. The tool is then called in JSON, inside the same tags."""
        if not _is_plain_object(schema) or schema.get("additionalProperties"):
            return None
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        ending = _literal("\n</parameter>\n")
        parameters = []
        for name, parameter in schema["properties"].items():
            if not isinstance(parameter, dict):
                return None
            keywords = {key: value for key, value in parameter.items() if key not in ANNOTATIONS}
            if keywords == {"type": "string"}:
                value = self._rule(f"ANY {ending}", "[lazy]")
            elif keywords.keys() == {"type", "enum"} and parameter["type"] == "string" and _is_texts(parameter["enum"]):
                value = f"({' | '.join(map(_literal, parameter['enum']))}) {ending}"
            elif parameter.get("type") in ("integer", "number", "boolean", "array", "object"):
                value = f"{self._json_rule(parameter | definitions, strict, parameter['type'])} {ending}"
            else:
                return None
            opening = _literal(f"<parameter={name}>\n")
            parameters.append(f"({opening} {value})" + ("" if name in schema.get("required", ()) else "?"))
        return parameters


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_texts(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, str) for value in values)


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = json.loads(tool.parameters or "{}") or {"properties": {}}
    return {"type": "object"} | (schema if isinstance(schema, dict) else {})


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    """`lenient` skips the keywords that llguidance cannot enforce."""
    if '"allOf"' not in json.dumps(schema):  # one part of an allOf would forbid the properties of another
        schema = _without_additional_properties(schema)
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE | {'lenient': lenient}})}"


def _is_plain_object(schema: dict[str, Any]) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.keys() <= ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def _without_additional_properties(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it asks for them, or a small model would never stop."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} | schema if _is_plain_object(schema) else dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _without_additional_properties(subschema) for name, subschema in schema[key].items()}
    if "items" in schema:
        closed["items"] = _without_additional_properties(schema["items"])
    return closed
