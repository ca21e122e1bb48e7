"""The one engine of a process, which is made at first use, and again after a fork."""

import atexit
import logging
import os
import sys
import threading
from dataclasses import dataclass

from opweave import _log, _opweave, _scripts
from opweave._operator import Definition

Options = dict[str, str]

# Held while an engine is made, a plugin is loaded or a graph is planned anew.
lock = threading.RLock()
current: _opweave.Engine | None = None
# The newest engine of a process that this one was forked from.
_inherited: _opweave.Engine | None = None
# Only this thread can be interrupted. Asking `threading` would take a tenth of a small run.
main_thread = threading.main_thread().ident
# Tells a forked child from its siblings, and from theirs.
fork_number = 0
_forks = 0
# The options of each library that this process, or the one it was forked from, has loaded.
_plugins: dict[str, Options] = {}
# The files among those that run in worker processes.
_isolated: set[str] = set()
# The operator that each name was last registered for, by itself and not as part of a file.
_operators: dict[str, Definition] = {}
# An engine whose first plugins are being loaded. Their Python code may use it.
_starting: _opweave.Engine | None = None


@dataclass(frozen=True)
class Stats:
    """The engine's counters. Times are in seconds, summed over all calls so far."""

    cpu_threads: int
    custom_op_threads: int
    peak_custom_op_threads: int
    pending: int
    """Operations that have been pushed and have not ended."""
    queued_cpu: int
    queued_custom_op: int
    waited_for_cap: float
    """How long calls have waited for a thread while the custom-op pool was at its cap."""
    held_back_by_limits: int
    waited_for_limits: float
    worker_restarts: int


def get() -> _opweave.Engine:
    """The engine of this process."""
    global current, _starting
    if engine := current:  # Another thread may hold the lock for as long as a download takes.
        return engine
    with lock:
        if engine := current or _starting:
            return engine
        try:
            _starting = _opweave.Engine(_inherited)
            _log.start()
            _load_first_plugins(_starting)
            current = _starting
            return current
        finally:
            _starting = None
            _log.start()


def _load_first_plugins(engine: _opweave.Engine) -> None:
    for definition in _operators.values():
        definition.with_backward()
        _add(engine, definition)
    if not _inherited or _inherited.custom_op_path() != engine.custom_op_path():
        for path in [] if engine.isolates_by_default() else engine.custom_op_path():
            _scripts.import_here(path)
        engine.load_custom_op_path()


def register(definition: Definition) -> None:
    """Adds an operator and its backward, in place of any that were registered under their names."""
    engine = get()
    if _operators.get(definition.full_name) is not definition:
        with lock:
            for needed in reversed(definition.with_backward()):
                _add(engine, needed)
                _operators[needed.full_name] = needed


def _add(engine: _opweave.Engine, definition: Definition) -> None:
    engine.register(definition.full_name, definition.domain, definition)


def load_plugin(
    path: str, options: Options, withheld: list[str], isolated: bool | None, replaceable: bool
) -> tuple[Options, list[str]]:
    """Returns the options in effect, and which of them are secrets.

    Those of an earlier loading serve if none are given, or for those that a pickle has `withheld`.
    """
    engine, file = get(), os.path.realpath(path)
    with lock:
        earlier = _plugins.get(file, {})
        if missing := [name for name in withheld if name not in earlier]:
            raise _opweave.error(
                "invalid_input",
                f"the option `{missing[0]}` of {path} is a secret, which a pickle leaves out;"
                " give it as `env:NAME`, to have it read from that environment variable",
            )
        options = options | {name: earlier[name] for name in withheld} or earlier
        by_default = file in _isolated if file in _plugins else engine.isolates_by_default()
        if not (is_isolated := by_default if isolated is None else isolated):
            _scripts.import_here(path)
        secrets = engine.load_plugin(path, list(options.items()), isolated, replaceable)
        _plugins[file] = options
        (_isolated.add if is_isolated else _isolated.discard)(file)
        return options, secrets


def check_device(device: str | None = None) -> None:
    """Raises `Error` if a GPU, by default that of `OPWEAVE_DEVICE`, cannot be used.

    After a kernel has faulted there, that lasts until the process ends, so a service's health check
    should ask this. It waits for no work.
    """
    get().check_device(device)


def stats() -> Stats:
    """The counters of this process's engine, as they are now."""
    return Stats(**get().stats())


def _write_profile() -> None:
    """Dropping the engine does this too, but a daemon thread or a stuck operator prevents that."""
    try:
        if current is not None:
            current.write_profile()
    except _opweave.Error as error:
        logging.getLogger("opweave").error("%s", error)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _leave_parent() -> None:
    global _forks, _inherited, current, fork_number, lock, main_thread
    main_thread = threading.get_ident()
    _inherited, current, lock = current or _inherited, None, threading.RLock()
    fork_number, _forks = hash((fork_number, _forks)) % 2**64, 0


if sys.executable and not getattr(sys, "frozen", False):
    _main = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
    _opweave.set_default_worker([sys.executable, "-S", _main])
_opweave.set_script_loader(_scripts.definitions)
atexit.register(_opweave.refuse_calls)
atexit.register(_write_profile)
os.register_at_fork(before=_count_fork, after_in_child=_leave_parent)
