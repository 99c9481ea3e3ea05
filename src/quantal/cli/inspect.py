"""List a model's tensors and how each is quantized, or its nodes."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantal.cli.options import MODEL_HELP, add_json_option
from quantal.cli.terminal import format_size, print_json, print_line, print_table, shorten_name, to_json_value
from quantal.errors import QuantalError
from quantal.model_graph import Node
from quantal.model_graph.cost import COUNTED_OPERATORS, count_multiply_adds
from quantal.models import Model, load
from quantal.models.files import FileChangedError
from quantal.models.tensor_records import BITS, LazyQParams, TensorRecord
from quantal.params import QParams

type Description = dict[str, Any]

MAX_LIST_ITEMS = 6  # Of a list in a table cell.
MAX_TABLE_SHAPES = 2  # Of the inputs or outputs in one row of the node table.
# The attributes in the node table, each with the value that is omitted. --json has all attributes.
TABLE_ATTRIBUTES = {
    "window": None,
    "stride": (1, 1),
    "dilation": (1, 1),
    "padding": ((0, 0), (0, 0)),
    "groups": 1,
    "axis": None,
    "perm": None,
    "activation": None,
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--nodes", action="store_true", help="list the operators of a TFLite or ONNX model")
    parser.add_argument("--metadata", action="store_true", help="list the file's key-value pairs")
    add_json_option(parser)


def run(arguments: Namespace) -> None:
    description = describe_model(load(arguments.model), arguments.nodes, arguments.metadata)
    if arguments.json and arguments.metadata:
        description["metadata"] = to_json_value(description["metadata"])
    (print_json if arguments.json else _print_model)(description)


def describe_model(model: Model, with_nodes: bool = False, with_metadata: bool = False) -> Description:
    """Return the object that `--json` prints, with the metadata not yet converted to JSON's types."""
    tensors = [_describe_record(name, record) for name, record in model.records.items()]
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor["dtype"]].append(tensor)
    dtype_totals = [{"dtype": dtype} | _compute_totals(group) for dtype, group in by_dtype.items()]
    description: Description = {
        "format": model.format,
        "tensors": tensors,
        "totals": _compute_totals(tensors) | {"by_dtype": sorted(dtype_totals, key=lambda totals: -totals["bytes"])},
        "inputs": [_describe_params(model, name) for name in model.inputs],
        "outputs": [_describe_params(model, name) for name in model.outputs],
    }
    if with_nodes:
        if not model.graph.list_tensors():
            raise QuantalError(f"This {model.format} file has no graph. Omit --nodes to list its tensors.")
        description["nodes"] = [_describe_node(model, node) for node in model.nodes]
        description["totals"]["multiply_adds"] = sum(node["multiply_adds"] or 0 for node in description["nodes"])
        description["totals"]["uncounted_nodes"] = sum(
            node["multiply_adds"] is None and node["op"] in COUNTED_OPERATORS for node in description["nodes"]
        )
        for model_input in description["inputs"]:
            model_input["dynamic_axes"] = model.graph.get_dynamic_axes(model_input["name"])
    if with_metadata:
        description["metadata"] = model.metadata
    model.files.check_versions()
    return description


def _compute_totals(tensors: Sequence[Description]) -> Description:
    # An unreadable tensor of a plain dtype may pack any number of weights into each element.
    counted = [tensor for tensor in tensors if not (tensor["problem"] and tensor["dtype"] in BITS)]
    weight_count = sum(math.prod(tensor["shape"]) for tensor in counted)
    return {
        "tensors": len(tensors),
        "weights": weight_count,
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "bits_per_weight": 8 * sum(tensor["bytes"] for tensor in counted) / weight_count if weight_count else None,
    }


def _describe_record(name: str, record: TensorRecord) -> Description:
    description: Description = {
        "name": name,
        "shape": record.raw.shape,
        "dtype": record.raw.dtype,
        "granularity": "block" if record.scaling else None,
        "axis": None,
        "block": None,
        "scale_range": None,
        "bytes": record.nbytes,
        "problem": record.problem,
    }
    if isinstance(params := record.scaling, LazyQParams):
        granularity = "block" if params.block else "tensor" if params.axis is None else "channel"
        description |= {"granularity": granularity, "axis": params.axis, "block": params.block}
        try:
            description["scale_range"] = params.compute_scale_range()
        except FileChangedError:
            raise
        except QuantalError as error:
            description["problem"] = str(error)
    return description


def _describe_params(model: Model, name: str) -> Description:
    description: Description = {"name": name} | dict.fromkeys(("dtype", "scale", "zero_point", "axis", "problem"))
    try:
        if isinstance(params := model.params.get(name), QParams):
            zero_point = np.asarray(params.zero_point).tolist()
            description |= {"dtype": params.dtype, "scale": params.scale.tolist(), "zero_point": zero_point}
            description["axis"] = params.axis
    except FileChangedError:
        raise
    except QuantalError as error:
        description["problem"] = str(error)
    return description


def _describe_node(model: Model, node: Node) -> Description:
    inputs, outputs = (
        [_describe_operand(model, name) if name else None for name in names] for names in (node.inputs, node.outputs)
    )
    return {
        "index": node.index,
        "op": node.op,
        "domain": node.domain,
        "name": node.name,
        "inputs": inputs,
        "outputs": outputs,
        "attributes": to_json_value(node.attributes),
        "weights": sum(_count_weights(model.records[name]) for name in node.inputs if name in model),
        "multiply_adds": count_multiply_adds(node, lambda name: model.infer_type(name).shape),
    }


def _count_weights(record: TensorRecord) -> int:
    is_index = not record.scaling and record.raw.dtype in ("int32", "int64")  # A shape, an axis or indices.
    return 0 if is_index else record.raw.size


def _describe_operand(model: Model, name: str) -> Description:
    """A stored tensor's parameters are summarized under "tensors", and not repeated for each node that reads it."""
    dtype, shape, problem = model.infer_type(name)
    is_stored = name in model or name in model.graph.constants
    description = {"name": name, "problem": model.problems.get(name)} if is_stored else _describe_params(model, name)
    problem = description["problem"] or problem
    return description | {"dtype": dtype, "shape": shape, "is_stored": is_stored, "problem": problem or None}


def _print_model(model: Description) -> None:
    tensors, totals = model["tensors"], model["totals"]
    if "metadata" in model:
        rows = [(shorten_name(key), shorten_name(_format_value(value))) for key, value in model["metadata"].items()]
        print_table(("key", "value"), rows)
        print_line()
    if "nodes" in model:
        _print_nodes(model["nodes"])
    elif "metadata" not in model:
        _print_tensors(tensors)
    _print_totals(totals["by_dtype"])

    quantized_count = sum(bool(tensor["granularity"] and not tensor["problem"]) for tensor in tensors)
    unreadable = [tensor for tensor in tensors if tensor["problem"]]
    summary = [
        f"{model['format']}: {len(tensors)} stored tensors",
        f"{quantized_count} of them quantized" + (f" and {len(unreadable)} unreadable" if unreadable else ""),
        format_size(totals["bytes"]),
    ]
    if totals["bits_per_weight"]:
        summary.append(f"{totals['bits_per_weight']:.2f} bits per weight")
    print_line(", ".join(summary))
    if "nodes" in model:
        note = f", and those of {count:,} nodes with unknown shapes" if (count := totals["uncounted_nodes"]) else ""
        print_line(f"{len(model['nodes']):,} nodes, {totals['multiply_adds']:,} multiply-adds{note}")
    for direction in ("input", "output"):
        for tensor in model[f"{direction}s"]:
            text = _format_params(tensor) if tensor["dtype"] else tensor["problem"] or "not quantized"
            note = f"; dynamic axes {list(axes)} are taken as 1" if (axes := tensor.get("dynamic_axes")) else ""
            print_line(f"{direction} {shorten_name(tensor['name'])}: {text}{note}")
    for tensor in unreadable:
        print_line(f"cannot read {shorten_name(tensor['name'])}: {tensor['problem']}")
    outputs = (output for node in model.get("nodes", ()) for output in node["outputs"] if output)
    for problem in dict.fromkeys(output["problem"] for output in outputs if output["problem"]):
        print_line(f"unknown: {problem}")


def _print_tensors(tensors: Sequence[Description]) -> None:
    rows = [
        (
            shorten_name(tensor["name"]),
            list(tensor["shape"]),
            _format_scheme(tensor),
            tensor["axis"],
            " to ".join(f"{scale:.4g}" for scale in dict.fromkeys(tensor["scale_range"] or ())),
            f"{tensor['bytes']:,}",
        )
        for tensor in tensors
    ]
    print_table(("name", "shape", "scheme", "axis", "scale range", "bytes"), rows, numeric=("axis", "bytes"))
    print_line()


def _print_totals(dtype_totals: Sequence[Description]) -> None:
    headers = ("type", "tensors", "weights", "bytes", "bits per weight")
    rows = [
        (
            totals["dtype"],
            *(f"{totals[key]:,}" for key in ("tensors", "weights", "bytes")),
            totals["bits_per_weight"] and f"{totals['bits_per_weight']:.2f}",
        )
        for totals in dtype_totals
    ]
    print_table(headers, rows, numeric=headers[1:])
    print_line()


def _print_nodes(nodes: Sequence[Description]) -> None:
    headers = ("node", "operator", "input", "output", "output type", "weights", "multiply-adds", "attributes")
    rows = []
    for node in nodes:
        inputs, outputs = ([tensor for tensor in node[key] if tensor] for key in ("inputs", "outputs"))
        activations = [tensor for tensor in inputs if not tensor["is_stored"]] or inputs[:1]
        rows.append(
            (
                node["index"],
                shorten_name(node["op"]),
                _format_shapes(activations),
                _format_shapes(outputs),
                _format_params(outputs[0]) if outputs else None,
                f"{node['weights']:,}" if node["weights"] else None,
                None if node["multiply_adds"] is None else f"{node['multiply_adds']:,}",
                _format_attributes(node["attributes"]),
            )
        )
    print_table(headers, rows, numeric=("node", "weights", "multiply-adds"))
    print_line()


def _format_scheme(tensor: Description) -> str:
    if tensor["problem"]:
        return f"{tensor['dtype']}, unreadable"
    if tensor["block"]:
        return f"{tensor['dtype']} per {'x'.join(map(str, tensor['block']))} block"
    return f"{tensor['dtype']} per {tensor['granularity']}" if tensor["scale_range"] else str(tensor["dtype"])


def _format_params(tensor: Description) -> str:
    if isinstance(scale := tensor.get("scale"), float):
        return f"{tensor['dtype']}, scale {scale:.9g}, zero point {tensor['zero_point']}"
    return f"{tensor['dtype']}, with several scales" if scale else tensor["dtype"] or "?"


def _format_shapes(tensors: Sequence[Description]) -> str:
    shapes = ["?" if tensor["shape"] is None else str(list(tensor["shape"])) for tensor in tensors[:MAX_TABLE_SHAPES]]
    return " ".join(shapes) + (f" +{len(tensors) - len(shapes)}" if len(tensors) > len(shapes) else "")


def _format_attributes(attributes: Description) -> str:
    return " ".join(
        f"{name}={shorten_name(_format_value(attributes[name])).replace(' ', '')}"
        for name, omitted in TABLE_ATTRIBUTES.items()
        if attributes.get(name) not in (None, to_json_value(omitted))
    )


def _format_value(value: object) -> str:
    if isinstance(value, list) and len(value) > MAX_LIST_ITEMS:
        return f"{len(value):,} items: {str(value[:MAX_LIST_ITEMS])[:-1]}, ...]"
    return str(to_json_value(value) if isinstance(value, bytes) else value)
