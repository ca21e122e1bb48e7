"""The worker process of an isolated plugin.

The engine runs this as a file and without `site`, so that a library's restart waits for no import.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def import_native_alone() -> None:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("opweave._opweave", [PACKAGE])
    if spec and spec.loader:
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def load_script(path: str, source: bytes) -> Sequence[object]:
    if sys.flags.no_site:
        import_module("site").main()
    sys.path.append(os.path.dirname(PACKAGE))
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115 (a worker may be killed)

    from opweave import _log, _scripts

    _log.start()
    return _scripts.definitions(path, source)


def main() -> None:
    if not __package__:
        sys.path = [folder for folder in sys.path if folder != os.path.realpath(PACKAGE)]
        import_native_alone()
    native = import_module("opweave._opweave")
    native.set_script_loader(load_script)
    if not native.serve_if_worker():
        sys.exit(
            "python -m opweave is the worker process of isolated plugins; the engine starts it"
        )


if __name__ == "__main__":
    main()
