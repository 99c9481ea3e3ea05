"""A TFLite operator's options, as the attributes of a Node."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from quantal.model_graph.attributes import create_attribute_error
from quantal.models.readers.flatbuffer import Table
from quantal.models.readers.tflite_schema import ENUMERATIONS, OPERATOR, OPTIONS, OPTIONS_2

# Operator -> (slot of the union's type, index in the union, fields).
_OPTION_TABLES = {
    op: (type_slot, union_index, fields.split())
    for type_slot, options in ((OPERATOR.options_type, OPTIONS), (OPERATOR.options_2_type, OPTIONS_2))
    for ops, (union_index, fields) in options.items()
    for op in ops.split()
}


def read_options(op: str, operator: Table) -> dict[str, Any]:
    """Return the options of the builtin operator `op`, with the schema's defaults for absent fields."""
    if op not in _OPTION_TABLES:
        return {}
    type_slot, union_index, fields = _OPTION_TABLES[op]
    # LiteRT ignores an options table of another operator's type.
    table = operator.read_table(type_slot + 1) if operator.read_number(type_slot, "B") == union_index else None
    options: dict[str, Any] = {}
    components: dict[str, dict[str, int]] = defaultdict(dict)
    for slot, field in enumerate(fields):
        if field != "-":
            full_name, field_type = field.split(":")
            name, _, axis = full_name.partition(".")
            options[name] = _read_field(op, name, table, slot, field_type)
            if axis:
                components[name][axis] = options[name]
    return options | {name: tuple(values[axis] for axis in sorted(values)) for name, values in components.items()}


def _read_field(op: str, name: str, table: Table | None, slot: int, field_type: str) -> Any:
    field_type, _, default = field_type.partition("=")
    if field_type == "text":
        return table.read_text(slot) if table else ""
    if field_type == "flex":
        return table.read_flexbuffer_map(slot) if table and table.find_vector(slot).size else None
    if field_type.startswith("["):
        return table.read_numbers(slot, field_type[1]) if table else ()
    code, members = ENUMERATIONS.get(field_type, (field_type, None))
    value: Any = {"?": bool, "f": float}.get(code, int)(int(default or 0))
    if table:
        value = table.read_number(slot, code, value)
    if members is not None and value not in members:
        raise create_attribute_error(op, name, value, f"a value from 0 to {len(members) - 1}")
    return value if members is None else members[value]
