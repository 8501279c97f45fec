"""Reads a tool's JSON Schema: its parameters, their types, and a short listing of them."""

import json
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_ANY_VALUE = {kind: f"<{kind}>" for kind in ("string", "integer", "number", "boolean")}
_MAX_HOPS = 6  # A schema may refer to itself.
_MAX_NESTING = 1  # The fields of objects that lie deeper are listed by name alone.


def list_parameters(root: Schema) -> str:
    """Returns the parameters' names, each with its choices or shape: `id, unit: c|k, tags: []`."""
    return _fields({"properties": parameter_schemas(root)}, root, nesting=0)


def parameter_schemas(root: Schema) -> Mapping[str, Any]:
    """Returns each parameter's schema, by name.

    The root may be only a `$ref` to the object that has them, as for a recursive pydantic model.
    """
    schema: Any = root
    for _ in range(_MAX_HOPS):
        if _is_reference(schema) and "properties" not in schema:
            schema = _referred(schema["$ref"], root)
    return schema.get("properties", {}) if isinstance(schema, Mapping) else {}


def json_types(schema: Any, root: Schema, hops: int = 0) -> set[str]:
    """Returns the JSON types that a value may have, or an empty set if the schema does not say."""
    if not isinstance(schema, Mapping) or hops > _MAX_HOPS:
        return set()
    of_choices = (JSON_TYPES.get(type(choice), set()) for choice in _choices(schema))
    of_parts = (json_types(part, root, hops + 1) for part in _parts(schema, root))
    return set(_declared_types(schema)).union(*of_choices, *of_parts)


def _fields(schema: Schema, root: Schema, nesting: int) -> str:
    listed = []
    for name, field in schema.get("properties", {}).items():
        hint = _hint(field, root, nesting, hops=0) if nesting <= _MAX_NESTING else ""
        listed.append(f"{name}: {hint}" if hint else name)
    return ", ".join(listed)


def _hint(schema: Any, root: Schema, nesting: int, hops: int) -> str:
    """Returns a field's choices or shape. A plain type is shown only beside one of those."""
    options = dict.fromkeys(_options(schema, root, nesting, hops))
    return "" if options.keys() <= set(_ANY_VALUE.values()) else "|".join(options)


def _options(schema: Any, root: Schema, nesting: int, hops: int) -> list[str]:
    """Returns the forms that a value may take.

    They may lie behind `$ref`, `anyOf`, `oneOf` or `allOf`, which is how pydantic and zod write
    enums, models and optional values.
    """
    if not isinstance(schema, Mapping) or hops > _MAX_HOPS:
        return []
    if choices := _choices(schema):
        return [c if isinstance(c, str) else json.dumps(c, ensure_ascii=False) for c in choices]
    parts = _parts(schema, root)
    if parts and "properties" not in schema and "items" not in schema:
        return [option for part in parts for option in _options(part, root, nesting, hops + 1)]
    options = []
    for kind in _declared_types(schema):
        if kind == "array":
            items = schema.get("items") or {"anyOf": schema.get("prefixItems", [])}  # A tuple's.
            options.append(f"[{_hint(items, root, nesting, hops + 1)}]")
        elif kind == "object":
            values = _hint(schema.get("additionalProperties"), root, nesting + 1, hops + 1)
            fields = _fields(schema, root, nesting + 1) or (values and f"<key>: {values}")
            options.append(f"{{{fields}}}")
        elif kind in _ANY_VALUE:
            options.append(_ANY_VALUE[kind])
    return options


def _choices(schema: Schema) -> list[Any]:
    return list(schema.get("enum") or ([schema["const"]] if "const" in schema else []))


def _declared_types(schema: Schema) -> list[str]:
    implied = "object" if "properties" in schema else "array" if "items" in schema else []
    declared = schema.get("type") or implied
    return [declared] if isinstance(declared, str) else list(declared)


def _parts(schema: Schema, root: Schema) -> list[Any]:
    """Returns the schemas that this one stands for. `allOf` is how older tools wrap a `$ref`."""
    referred = [_referred(schema["$ref"], root)] if "$ref" in schema else []
    wrapped = schema.get("allOf", [])
    wrapped = ([part for part in wrapped if _is_reference(part)] or wrapped)[:1]
    return [*referred, *wrapped, *schema.get("anyOf", []), *schema.get("oneOf", [])]


def _is_reference(schema: Any) -> bool:
    return isinstance(schema, Mapping) and "$ref" in schema


def _referred(reference: str, root: Schema) -> Any:
    """Returns the part of `root` that a reference such as `#/$defs/Unit` points to, or None."""
    start, *steps = reference.split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(i): item for i, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found
