"""The OpenAPI schemas of operations and events, as discriminated unions.

`wire.Operation.result` and `wire.CloudEvent.data` are plain dicts, so that an old SDK can read a
newer server. The document is more exact: it has one variant for each kind of operation and each
type of event. The variants are generated from the structs, so a new one cannot be left out.
"""

from collections.abc import Iterable
from typing import Any, get_args

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import IN_THE_ENVELOPE, TYPES

Schemas = dict[str, dict[str, Any]]

REFERENCE = "#/components/schemas/{name}"
# Fields that a struct requires, but that events stored by an earlier release do not have.
ABSENT_FROM_OLD_EVENTS: dict[type, tuple[str, ...]] = {
    events.Snapshot: ("tenant_id", "size", "made_from"),
}

_KINDS: tuple[wire.OperationKind, ...] = get_args(wire.OperationKind)


def complete(schemas: Schemas, bodies: Iterable[type]) -> None:
    """Adds the request bodies to the routes' schemas, and types `Operation` and `CloudEvent`."""
    results = [wire.RESULT_OF_KIND[kind] for kind in _KINDS]
    options = [events.OPTIONS_OF_KIND[kind] for kind in _KINDS]
    generated = _generate([*results, *options, *TYPES.values()])
    for schema in generated.values():
        _describe_defaults(schema)
    for struct, fields in ABSENT_FROM_OLD_EVENTS.items():
        schema = generated[struct.__name__]
        schema["required"] = [name for name in schema["required"] if name not in fields]
    schemas.update(generated | _generate(bodies))
    _type_operations(schemas)
    _type_events(schemas)


def reference(name: str) -> dict[str, str]:
    return {"$ref": REFERENCE.format(name=name)}


def _generate(structs: Iterable[type]) -> Schemas:
    return msgspec.json.schema_components(structs, ref_template=REFERENCE)[1]


def _describe_defaults(schema: dict[str, Any]) -> None:
    """Moves each `default` into the description, since generators take it for "always present"."""
    for field in schema.get("properties", {}).values():
        default = field.pop("default", None)
        if isinstance(default, str | int | float):
            meaning = f"If absent, `{msgspec.json.encode(default).decode()}`."
            field["description"] = f"{field.get('description', '')} {meaning}".lstrip()


def _type_operations(schemas: Schemas) -> None:
    variants = {}
    for kind in _KINDS:
        result = {
            "description": "Null until the operation has succeeded.",
            "oneOf": [reference(wire.RESULT_OF_KIND[kind].__name__), {"type": "null"}],
        }
        variants[kind] = _add(
            schemas,
            f"{_camel_case(kind)}Operation",
            _with(schemas["Operation"], kind=_constant(kind), result=result),
        )
    schemas["Operation"] = _union("Operation", "kind", variants)


def _type_events(schemas: Schemas) -> None:
    variants = {}
    for event_type, struct in TYPES.items():
        name = struct.__name__
        data = _without(schemas.pop(name), IN_THE_ENVELOPE)
        if struct is events.OperationRequested:
            data = _requested_by_kind(schemas, data)
        elif struct is events.OperationSucceeded:
            data = _with(data, result=_any_result(schemas))
        dataschema = {
            "description": f"The version is {struct.schema_version}, or lower in an older event.",
            "type": "string",
            "pattern": "^urn:sandlot:event:" + event_type.replace(".", r"\.") + ":[0-9]+$",
        }
        envelope = _with(
            schemas["CloudEvent"],
            type=_constant(event_type),
            dataschema=dataschema,
            data=reference(_add(schemas, f"{name}Data", data)),
        )
        variants[event_type] = _add(schemas, f"{name}Event", envelope)
    schemas["CloudEvent"] = _union("CloudEvent", "type", variants)


def _requested_by_kind(schemas: Schemas, data: dict[str, Any]) -> dict[str, Any]:
    variants = {}
    for kind in _KINDS:
        options = reference(events.OPTIONS_OF_KIND[kind].__name__)
        variant = _with(data, kind=_constant(kind), options=options)
        variants[kind] = _add(schemas, f"{_camel_case(kind)}OperationRequestedData", variant)
    return _union("OperationRequestedData", "kind", variants)


def _any_result(schemas: Schemas) -> dict[str, Any]:
    """The event does not name its operation's kind, so this union has no discriminator.

    Some results have no required field and would match any object. Listing the fields of all
    results beside the union makes sure that each still has its type.
    """
    names = sorted({struct.__name__ for struct in wire.RESULT_OF_KIND.values()})
    fields: dict[str, Any] = {}
    for name in names:
        for field, schema in schemas[name]["properties"].items():
            # A build's `version` is an id, and a commit's is a number.
            is_same = fields.setdefault(field, schema).get("type") == schema.get("type")
            fields[field] = schema if is_same else {"anyOf": [fields[field], schema]}
    return {"type": "object", "properties": fields, "anyOf": [reference(name) for name in names]}


def _union(title: str, field: str, variants: dict[Any, str]) -> dict[str, Any]:
    mapping = {tag: REFERENCE.format(name=name) for tag, name in variants.items()}
    return {
        "title": title,
        "oneOf": [reference(name) for name in variants.values()],
        "discriminator": {"propertyName": field, "mapping": mapping},
    }


def _add(schemas: Schemas, name: str, schema: dict[str, Any]) -> str:
    assert name not in schemas, f"two schemas are called {name}"
    schemas[name] = schema | {"title": name}
    return name


def _with(schema: dict[str, Any], /, **properties: object) -> dict[str, Any]:
    return schema | {"properties": schema["properties"] | properties}


def _without(schema: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return schema | {
        "properties": {k: v for k, v in schema["properties"].items() if k not in names},
        "required": [name for name in schema["required"] if name not in names],
    }


def _constant(value: str) -> dict[str, Any]:
    # More generators understand a one-item enum than `const`.
    return {"type": "string", "enum": [value]}


def _camel_case(kind: str) -> str:
    return kind.title().replace("_", "")
