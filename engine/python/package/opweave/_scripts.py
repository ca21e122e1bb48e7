"""Python files as plugins."""

import ast
import hashlib
import os
import pkgutil
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from opweave import _exceptions, _opweave
from opweave._operator import Definition, definition_of

# For each file: the content that was last run, and its module.
_modules: dict[str, tuple[bytes, ModuleType]] = {}
_importing: dict[str, threading.RLock] = {}


def import_here(path: str) -> list[Definition]:
    """Runs a plugin's code if it is Python, on the thread that asks for it and not the engine's.

    So it can be interrupted, and can use the engine.
    """
    if not (path.endswith(".py") and os.path.isfile(path) and os.access(path, os.R_OK)):
        return []  # The engine says what is wrong with it.
    with open(path, "rb") as file:
        return _operators(path, file.read(), f"cannot load plugin {path}: ")


def definitions(path: str, source: bytes) -> list[Definition]:
    """The operators that a file defines or imports, for the engine."""
    if not (found := _operators(path, source)):
        raise _opweave.error("invalid_input", "it has no function or class with @opweave.operator")
    for definition in found:
        definition.is_from_file = True
    return found


def _operators(path: str, source: bytes, context: str = "") -> list[Definition]:
    path = os.path.realpath(path)
    with _importing.setdefault(path, threading.RLock()):
        if path not in _modules or _modules[path][0] != source:
            try:
                _modules[path] = source, _import(path, source)
            except (Exception, SystemExit) as raised:
                why = _exceptions.summary(raised)
                raise _opweave.error("invalid_input", context + why) from raised
        found = filter(None, map(definition_of, list(vars(_modules[path][1]).values())))
    return list(dict.fromkeys(needed for it in found for needed in it.with_backward()))


def _import(path: str, source: bytes) -> ModuleType:
    folder = os.path.dirname(path)
    # Not `ast.parse`, whose own line a syntax error would be blamed on.
    tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    _check_own_modules(folder, tree)
    digest = hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]
    module = ModuleType(f"_opweave_plugin_{digest}")
    module.__file__, sys.modules[module.__name__] = path, module
    if folder not in sys.path:
        sys.path.append(folder)  # for what its functions import later
    sys.path.insert(0, folder)
    try:
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(folder)
    return module


def _check_own_modules(folder: str, tree: ast.AST) -> None:
    """A process has one module of each name, so an import could silently get a stranger."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module.partition(".")[0])
    for name in names & {module.name for module in pkgutil.iter_modules([folder])}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).parent.resolve() not in (Path(folder), Path(folder, name)):
            raise ImportError(f"`{name}` is already {file}; rename one, or isolate the plugin")


os.register_at_fork(after_in_child=_importing.clear)
