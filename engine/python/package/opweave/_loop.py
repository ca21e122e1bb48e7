"""Event loops: the package's own, which runs `async` operators, and those that await runs."""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import threading
from typing import Any
from weakref import WeakKeyDictionary

from opweave import _opweave

# The thread of the package's loop, once this process has one.
thread: int | None = None
_bell: _opweave.Bell | None = None
_starting = threading.Lock()
_numbers = itertools.count()
# For each loop that has awaited a run: its bell, and who waits for which number.
_waiting: WeakKeyDictionary[
    asyncio.AbstractEventLoop, tuple[_opweave.Bell, dict[int, asyncio.Future[None]]]
] = WeakKeyDictionary()


def bell() -> _opweave.Bell:
    """The bell of the loop for `async` operators, which is started if this process has none."""
    global _bell, thread
    with _starting:
        if _bell is None:
            new = _opweave.Bell()
            server = threading.Thread(target=_serve, args=[new], name="opweave-async", daemon=True)
            server.start()
            _bell, thread = new, server.ident
        return _bell


def refuse_to_block(what: str, instead: str) -> None:
    """Raises `Error` in an `async` operator."""
    if threading.get_ident() == thread:
        raise _opweave.error("misuse", f"{what} would hold up every async operator; use {instead}")


async def outputs_of(run: _opweave.PendingRun) -> dict[str, Any]:
    """Waits for a run, which is cancelled if this task is."""
    loop, number = asyncio.get_running_loop(), next(_numbers)
    if loop not in _waiting:
        _waiting[loop] = _opweave.Bell(), {}
        loop.add_reader(_waiting[loop][0].fileno(), _wake, *_waiting[loop])
    ringing, futures = _waiting[loop]
    try:
        while (outputs := run.poll(ringing, number)) is None:
            futures[number] = loop.create_future()
            await futures[number]
        return outputs
    finally:
        futures.pop(number, None)
        run.close()


def _wake(ringing: _opweave.Bell, futures: dict[int, asyncio.Future[None]]) -> None:
    for number in ringing.take():
        if isinstance(number, int) and number in futures and not futures[number].done():
            futures[number].set_result(None)


def _serve(ringing: _opweave.Bell) -> None:
    loop = asyncio.new_event_loop()
    tasks: dict[int, asyncio.Task[None]] = {}

    def forget(job: _opweave.Job, task: asyncio.Task[None]) -> None:
        del tasks[job.number]
        if task.cancelled():  # before it began
            job.fail(asyncio.CancelledError())

    def answer() -> None:
        for event in ringing.take():
            if not isinstance(event, int):
                tasks[event.number] = loop.create_task(_run(event))
                tasks[event.number].add_done_callback(functools.partial(forget, event))
            elif event in tasks:
                tasks[event].cancel()

    loop.add_reader(ringing.fileno(), answer)
    while True:
        try:
            loop.run_forever()
        except (KeyboardInterrupt, SystemExit):  # from a task that an operator has started
            continue


async def _run(job: _opweave.Job) -> None:
    try:
        job.finish(await job.start())
    except GeneratorExit:  # A forked child is collecting its parent's task.
        raise
    except BaseException as raised:
        job.fail(raised)


def _forget_parent() -> None:
    global _bell, _starting, thread
    _bell, _starting, thread = None, threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parent)
