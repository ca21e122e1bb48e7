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
    is_nested = _opweave.is_in_operator()
    if definition := definition_of(operator):
        if not is_nested:
            _engine.register(definition)
        operator = definition.full_name
    if not isinstance(operator, str):
        raise TypeError(f"{operator!r} is neither an operator nor the name of one")
    results = _opweave.call(
        None if is_nested else _engine.get(),
        operator,
        [None if it is None else to_array(f"input {at}", it) for at, it in enumerate(inputs)],
        [(name, to_attr(name, value)) for name, value in attrs.items() if value is not None],
        outputs,
        opset,
    )
    arrays = tuple(to_output(str(at), result) for at, result in enumerate(results))
    return arrays[0] if len(arrays) == 1 else arrays
