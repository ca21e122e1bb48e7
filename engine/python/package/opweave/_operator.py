"""Operators that are written in Python."""

from __future__ import annotations

import copy
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from opweave import _loop, _opweave, _signature
from opweave._arrays import to_array, to_output
from opweave._signature import Port

if TYPE_CHECKING:
    from opweave._opweave import _Output, _Value

_Target = TypeVar("_Target", bound=Callable[..., Any])
_MARK = "__opweave_operator__"


@dataclass(frozen=True)
class Example:
    """A call of an operator, which `opweave check` makes and then varies."""

    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    """What it should return, if that is stated. Floats need only be close."""
    _: KW_ONLY
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fails: str | None = None
    """The kind of error, if it should fail."""


def operator(
    domain: str,
    name: str | None = None,
    *,
    pure: bool = False,
    state: Literal["ordered", "pooled"] | None = None,
    backward: Callable[..., Any] | None = None,
    examples: Iterable[Example] = (),
) -> Callable[[_Target], _Target]:
    """Marks a function or a class as an operator, and leaves it as it is otherwise.

    Positional parameters are inputs, keyword-only ones are attributes, and a tuple is several
    outputs. A class takes its attributes in `__init__` and its inputs in `__call__`.

    Args:
        domain: What comes before the dot in its full name.
        name: What comes after it. By default `count_words` is `CountWords`.
        pure: Promises that the outputs depend only on the inputs and attributes, and that there
            is no other effect.
        state: Which calls share an instance of a class. By default they are `"ordered"`, or all
            share one if it is pure.
        backward: The operator that computes its gradients.
        examples: Calls for `opweave check`.
    """
    if not isinstance(domain, str):
        raise TypeError('an operator needs a domain, as in @opweave.operator("demo")')

    def mark(target: _Target) -> _Target:
        if not (inspect.isfunction(target) or inspect.isclass(target)):
            raise TypeError(f"an operator must be a function or a class, not {target!r}")
        try:
            definition = Definition(target, domain, name, pure, state, backward, examples)
        except TypeError as error:
            raise TypeError(f"{target.__name__} cannot be an operator: {error}") from None
        setattr(target, _MARK, definition)
        return target

    return mark


def definition_of(target: object) -> Definition | None:
    """What the decorator has left. A subclass does not inherit it."""
    if not (inspect.isfunction(target) or inspect.isclass(target)):
        return None
    definition: Definition | None = vars(target).get(_MARK)
    if definition and definition.target is not target:  # `functools.wraps` has copied the mark.
        definition = copy.copy(definition)
        definition.target, definition.is_from_file = target, False
        definition.is_async |= inspect.iscoroutinefunction(target)
        setattr(target, _MARK, definition)
    return definition


class Definition:
    """An operator as `operator.rs` and `kernel.rs` read and call it."""

    bell: _opweave.Bell | None = None
    # Whether a plugin's file provides it, so that it is not registered by itself.
    is_from_file = False

    def __init__(
        self,
        target: Callable[..., Any],
        domain: str,
        name: str | None,
        pure: bool,
        state: str | None,
        backward: Callable[..., Any] | None,
        examples: Iterable[Example],
    ) -> None:
        words = target.__name__.split("_")
        self.target, self.domain, self.pure = target, domain, bool(pure)
        self.name = name or "".join(word[:1].upper() + word[1:] for word in words)
        self.full_name = f"{domain}.{self.name}"
        self.doc = inspect.cleandoc(target.__doc__ or "")
        self._is_class = isinstance(target, type)
        if state not in (None, "ordered", "pooled") or (state and not self._is_class):
            raise TypeError('only a class has state, which is "ordered" or "pooled"')
        self.state = state or ("ordered" if self._is_class and not pure else None)
        self._read_signature()
        self.backward = definition_of(backward)
        if backward and (self.backward is None or self.backward.domain != domain):
            raise TypeError(f"its backward must be an operator of the domain `{domain}`")
        self.backward_name = self.backward.name if self.backward else ""
        self.lowered_examples = [self._lower(example) for example in examples]

    def with_backward(self) -> list[Definition]:
        """It and those that it needs, ready to be registered in this process."""
        self.bell = _loop.bell() if self.is_async else None
        return [self, *(self.backward.with_backward() if self.backward else [])]

    def bind(self, attrs: dict[str, Any]) -> Callable[..., Any]:
        """What to call with the inputs of a node that has these attributes."""
        declared = {attr.name: attr.from_engine for attr in self.attrs}
        values = {name: declared.get(name, _signature.undeclared)(it) for name, it in attrs.items()}
        if self._is_class:
            return typing.cast("Callable[..., Any]", self.target(**values))
        return functools.partial(self.target, **values) if values else self.target

    def to_argument(self, value: _Output) -> Any:
        """An input that is not an array of plain numbers."""
        array = to_output("input", value)
        array.flags.writeable = False
        return array

    def to_values(self, returned: Any, count: int) -> list[_Value]:
        """The outputs, if they are not all arrays of plain numbers."""
        found = "None" if returned is None else f"a {type(returned).__name__}"
        if not self.outputs and returned is not None:
            raise _opweave.error("misuse", f"it returned {found}, but is annotated `-> None`")
        if not self.returns_tuple and isinstance(returned, tuple):
            advice = "for several outputs, annotate it as `-> tuple[NDArray, NDArray]`"
            raise _opweave.error("misuse", f"it returned a tuple, but has one output; {advice}")
        if self.returns_tuple and (not isinstance(returned, tuple) or len(returned) != count):
            found = f"{len(returned)} values" if isinstance(returned, tuple) else found
            raise _opweave.error("misuse", f"it must return a tuple of {count}, not {found}")
        items = returned if self.returns_tuple else [returned][:count]
        return _to_values("output", self.outputs, items, "misuse")

    def _read_signature(self) -> None:
        target: Any = self.target
        if self._is_class and not any("__call__" in vars(base) for base in target.__mro__):
            raise TypeError("a class takes its inputs in `__call__`, and it has none")
        function = target.__call__ if self._is_class else target
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it is a generator; for state between calls, write a class")
        self.is_async = inspect.iscoroutinefunction(function)
        parameters, result = _parameters(function, skip=self._is_class)
        inputs = [it for it in parameters if it[0].kind <= Parameter.VAR_POSITIONAL]
        attrs = parameters[len(inputs) :]
        if self._is_class and attrs:
            raise TypeError("a class takes its attributes in `__init__`, not in `__call__`")
        if self._is_class and target.__init__ is not object.__init__:
            attrs, _ = _parameters(target.__init__, skip=True)
        self.inputs = [_signature.input_port(*it) for it in inputs]
        self.outputs, self.returns_tuple = _signature.output_ports(result)
        self.open_attrs = any(it.kind is Parameter.VAR_KEYWORD for it, _ in attrs)
        self.attrs = [_signature.attribute(*it) for it in attrs[: len(attrs) - self.open_attrs]]

    def _lower(self, example: Example) -> tuple[object, ...]:
        return (
            [(name, _signature.to_attr(name, value)) for name, value in example.attrs.items()],
            _to_values("an example's input", self.inputs, example.inputs, "invalid_input"),
            _to_values("an example's output", self.outputs, example.outputs, "invalid_input"),
            example.fails,
        )


def _parameters(function: Any, skip: bool) -> tuple[list[tuple[Parameter, object]], object]:
    """Each with its annotation, and that of the result."""
    try:
        hints = typing.get_type_hints(function)
    except NameError as error:
        raise TypeError(f"its annotations cannot be evaluated: {error}") from None
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return [(it, hints.get(it.name, Any)) for it in parameters], hints.get("return", Any)


def _to_values(what: str, ports: list[Port], items: Iterable[Any], kind: str) -> list[_Value]:
    values: list[_Value] = []
    for position, item in enumerate(items):
        port = ports[min(position, len(ports) - 1)] if ports else Port(str(position), [])
        is_omitted = item is None and port.optional
        name = f"{what} `{port.name}`"
        values.append(None if is_omitted else to_array(name, item, port.types, kind))
    return values
