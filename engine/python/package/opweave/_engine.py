"""The one engine of a process, which is made at first use, and again after a fork."""

import atexit
import logging
import os
import sys
import threading

from opweave import _log, _opweave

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


def get() -> _opweave.Engine:
    """The engine of this process."""
    global current
    with lock:
        if current is None:
            try:
                current = _opweave.Engine(_inherited)
            finally:
                _log.start()
        return current


def load_plugin(
    path: str, options: Options, withheld: list[str], isolated: bool | None
) -> tuple[Options, list[str]]:
    """Returns the options in effect, and which of them are secrets.

    Those of an earlier loading serve if none are given, or for those that a pickle has `withheld`.
    """
    with lock:
        earlier = _plugins.get(os.path.realpath(path), {})
        if missing := [name for name in withheld if name not in earlier]:
            raise _opweave.invalid_input(
                f"the option `{missing[0]}` of {path} is a secret, which a pickle leaves out;"
                " give it as `env:NAME`, to have it read from that environment variable"
            )
        options = options | {name: earlier[name] for name in withheld} or earlier
        secrets = get().load_plugin(path, list(options.items()), isolated)
        _plugins.setdefault(os.path.realpath(path), options)
        return options, secrets


def check_device(device: str | None = None) -> None:
    """Raises `Error` if a GPU, by default that of `OPWEAVE_DEVICE`, cannot be used.

    After a kernel has faulted there, that lasts until the process ends, so a service's health check
    should ask this. It waits for no work.
    """
    # Not under the lock, which another thread may hold for as long as a download takes.
    (current or get()).check_device(device)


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
atexit.register(_write_profile)
os.register_at_fork(before=_count_fork, after_in_child=_leave_parent)
