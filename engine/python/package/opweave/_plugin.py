"""Plugins, in all the forms in which they can be given."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from opweave import _engine
from opweave._operator import Definition, definition_of

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Plugin:
    """A plugin's file and how to load it, for `load_plugin` or the `plugins` of a `Predictor`."""

    path: Path
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The plugin's own options, such as an endpoint."""
    _: KW_ONLY
    isolated: bool | None = None
    """Whether it runs in a worker process. `None` leaves that to `CUSTOM_OP_ISOLATION`."""
    replaceable: bool = False
    """Whether loading it again, once its file or its options have changed, replaces it."""


AnyPlugin = Path | Plugin | tuple[Path, Mapping[str, str]] | Callable[..., Any]


def load_plugin(plugin: AnyPlugin) -> None:
    """Makes a plugin's operators known to `call` and to later predictors."""
    if isinstance(it := understand(plugin), Definition):
        _engine.register(it)
    else:
        _engine.load_plugin(absolute(it.path), dict(it.options), [], it.isolated, it.replaceable)


def understand(given: AnyPlugin) -> Plugin | Definition:
    if isinstance(given, Plugin):
        return given
    if isinstance(given, tuple):
        return Plugin(*given)
    if isinstance(given, str | os.PathLike):
        return Plugin(given)
    if definition := definition_of(given):
        return definition
    raise TypeError(f"a plugin must be a path, a Plugin or an @opweave.operator, not {given!r}")


def absolute(path: Path) -> str:
    """Unlike `os.path.abspath`, this keeps the meaning of `..` after a link."""
    return os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)
