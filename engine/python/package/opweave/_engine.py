"""The one engine of a process, which is made at first use, and again after a fork."""

import atexit
import logging
import os
import sys
import threading
from dataclasses import dataclass

from opweave import _log, _loop, _opweave, _scripts
from opweave._operator import Definition

Options = dict[str, str]

# A thread takes these in this order. A plugin's Python code runs under the first two at most.
_starting = threading.RLock()
# Held while an unpickled or inherited predictor is planned anew.
planning = threading.RLock()
# Held while a file is loaded, and from registering an operator until what needs it is planned.
naming = threading.RLock()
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
# Whether `current` has its first plugins. Until then, only their own code may use it.
_is_ready = False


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
    global current, _is_ready
    engine = current
    if engine and (_is_ready or _opweave.is_in_operator() or threading.get_ident() == _loop.thread):
        return engine
    with _starting:
        if engine := current:
            return engine
        try:
            current = _opweave.Engine(_inherited)
            _log.start()
            _load_first_plugins(current)
            _is_ready = True
            return current
        finally:
            current = current if _is_ready else None
            _log.start()


def _load_first_plugins(engine: _opweave.Engine) -> None:
    for name, definition in _operators.items():
        engine.register(name, definition.domain, definition.with_backward()[0])
    if not _inherited or _inherited.custom_op_path() != engine.custom_op_path():
        for path in [] if engine.isolates_by_default() else engine.custom_op_path():
            _import(engine, path)
        engine.load_custom_op_path()


def _import(engine: _opweave.Engine, path: str) -> None:
    """A file that has used its own operators as it ran now takes them over."""
    for definition in _scripts.import_here(path):
        with naming:
            if _operators.get(definition.full_name) is definition:
                engine.register(definition.full_name, definition.domain, None)
                del _operators[definition.full_name]


def register(definition: Definition) -> None:
    """Adds an operator and its backward, in place of any that were registered under their names."""
    engine = get()
    with naming:
        for needed in definition.with_backward():
            if not needed.is_from_file and _operators.get(needed.full_name) is not needed:
                engine.register(needed.full_name, needed.domain, needed)
                _operators[needed.full_name] = needed


def load_plugin(
    path: str, options: Options, withheld: list[str], isolated: bool | None, replaceable: bool
) -> tuple[Options, list[str]]:
    """Returns the options in effect, and which of them are secrets.

    Those of an earlier loading serve if none are given, or for those that a pickle has `withheld`.
    """
    engine, file = get(), os.path.realpath(path)
    by_default = file in _isolated if file in _plugins else engine.isolates_by_default()
    if not (is_isolated := by_default if isolated is None else isolated):
        _import(engine, path)
    with naming:
        earlier = _plugins.get(file, {})
        if missing := [name for name in withheld if name not in earlier]:
            raise _opweave.error(
                "invalid_input",
                f"the option `{missing[0]}` of {path} is a secret, which a pickle leaves out;"
                " give it as `env:NAME`, to have it read from that environment variable",
            )
        options = options | {name: earlier[name] for name in withheld} or earlier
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
    global _forks, _inherited, current, fork_number, main_thread
    global _is_ready, _starting, naming, planning
    _opweave.leave_operator()
    main_thread = threading.get_ident()
    _inherited, current, _is_ready = current if _is_ready else _inherited, None, False
    _starting, planning, naming = threading.RLock(), threading.RLock(), threading.RLock()
    fork_number, _forks = hash((fork_number, _forks)) % 2**64, 0


if sys.executable and not getattr(sys, "frozen", False):
    _main = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
    _opweave.set_default_worker([sys.executable, "-S", _main])
_opweave.set_script_loader(_scripts.definitions)
atexit.register(_opweave.refuse_calls)
atexit.register(_write_profile)
os.register_at_fork(before=_count_fork, after_in_child=_leave_parent)
