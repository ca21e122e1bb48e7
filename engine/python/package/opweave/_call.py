"""Calling one operator, with no graph around it."""

from collections.abc import Callable
from typing import Any

from opweave import _engine, _loop, _opweave
from opweave._arrays import to_array, to_output
from opweave._operator import definition_of
from opweave._signature import to_attr


def call(
    operator: str | Callable[..., Any],
    /,
    *inputs: Any,
    outputs: int | None = None,
    opset: int | None = None,
    **attrs: Any,
) -> Any:
    """Runs an operator once, and returns its output, or a tuple if it has several.

    Inside an operator, the call nests in that one and needs no free thread.

    Args:
        operator: Its name, such as `"MatMul"` or `"text.Tokenize"`, or one written in Python.
        inputs: Arrays, in the order of its ports. `None` omits an optional one. Python's own
            floats become `float32`, and its integers `int64`.
        outputs: How many to ask for, if some are optional or variadic.
        opset: The version of its domain, in place of the newest.
        attrs: Its attributes. A `Path` stands for that file's content.
    """
    _loop.refuse_to_block("`opweave.call`", "`await asyncio.to_thread(opweave.call, ...)`")
    definition = definition_of(operator)
    if not isinstance(name := definition.full_name if definition else operator, str):
        raise TypeError(f"{operator!r} is neither an operator nor the name of one")
    types = dict(enumerate(port.types for port in definition.inputs)) if definition else {}
    arguments = (
        [
            None if it is None else to_array(f"input {at}", it, types.get(at, ()))
            for at, it in enumerate(inputs)
        ],
        [(key, to_attr(key, value)) for key, value in attrs.items() if value is not None],
        outputs,
        opset,
    )
    if definition and not definition.is_from_file:
        if _opweave.is_in_isolated_operator():
            why = f"in a worker, {name} must be a global of the plugin's file to be called"
            raise _opweave.error("misuse", why)
        engine = _engine.get()
        with _engine.naming:
            _engine.register(definition)
            started = _opweave.Call(engine, name, *arguments)
    else:
        is_nested = _opweave.is_in_operator()
        started = _opweave.Call(None if is_nested else _engine.get(), name, *arguments)
    results = started.wait()
    arrays = tuple(to_output(str(at), result) for at, result in enumerate(results))
    return arrays[0] if len(arrays) == 1 else arrays
