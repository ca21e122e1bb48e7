"""Python files as plugins."""

import hashlib
import os
import sys
from types import ModuleType

from opweave import _exceptions, _opweave
from opweave._operator import Definition, definition_of

# For each file: the content that was last run, and its module.
_modules: dict[str, tuple[bytes, ModuleType]] = {}


def import_here(path: str) -> None:
    """Runs a plugin's code if it is Python, on the thread that asks for it and not the engine's.

    So it can be interrupted, and can make predictors.
    """
    if not (path.endswith(".py") and os.path.isfile(path) and os.access(path, os.R_OK)):
        return  # The engine says what is wrong with it.
    try:
        with open(path, "rb") as file:
            _import(path, file.read())
    except (Exception, SystemExit) as raised:
        why = f"cannot load plugin {path}: {_exceptions.summary(raised)}"
        raise _opweave.error("invalid_input", why) from raised


def definitions(path: str, source: bytes) -> list[Definition]:
    """The operators that a file defines or imports."""
    found = filter(None, map(definition_of, list(vars(_import(path, source)).values())))
    if all_needed := dict.fromkeys(needed for it in found for needed in it.with_backward()):
        return list(all_needed)
    raise _opweave.error("invalid_input", "it has no function or class with @opweave.operator")


def _import(path: str, source: bytes) -> ModuleType:
    path = os.path.abspath(path)
    if path not in _modules or _modules[path][0] != source:
        digest = hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]
        module = ModuleType(f"_opweave_plugin_{digest}")
        module.__file__, sys.modules[module.__name__] = path, module
        if os.path.dirname(path) not in sys.path:
            sys.path.append(os.path.dirname(path))
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _modules[path] = source, module
    return _modules[path][1]
