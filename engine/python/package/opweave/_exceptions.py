"""What an operator's exception means to the engine."""

import asyncio
import os
import traceback

from opweave._opweave import Error

Origin = tuple[str, str, str | None]

# The first that fits counts. Anything else is a bug in the operator.
_KINDS: list[tuple[type[BaseException], str]] = [
    (UnicodeError, "panic"),
    (ValueError, "invalid_input"),
    (NotImplementedError, "unsupported"),
    (TimeoutError, "deadline"),
    (asyncio.TimeoutError, "deadline"),
    (OSError, "unavailable"),
    (MemoryError, "out_of_memory"),
    (asyncio.CancelledError, "cancelled"),
    (KeyboardInterrupt, "cancelled"),
]


def explain(raised: BaseException, is_worker: bool) -> tuple[str, str, Origin | None, object]:
    """The error's kind, its message, the node that it names, and its cause.

    Only text leaves a worker, so there the cause is the traceback.
    """
    cause: BaseException | None = raised
    if isinstance(raised, Error) and hasattr(raised, "kind"):
        kind, message, cause = str(raised.kind), raised.message, raised.__cause__
        origin = (raised.node, raised.operator or "", raised.plugin) if raised.node else None
    else:
        kind = next((kind for cls, kind in _KINDS if isinstance(raised, cls)), "panic")
        message, origin = summary(raised), None
        if type(raised) is ValueError and message.endswith(" is read-only"):  # NumPy's words
            kind, message = "misuse", f"{message}; copy an input before you change it"
    if is_worker and cause:
        return kind, message, origin, _valid("".join(traceback.format_exception(cause)))
    return kind, message, origin, cause


def summary(raised: BaseException) -> str:
    """One line that says what was raised, and the last place in the user's own code."""
    places = [
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(raised.__traceback__)
    ]
    places = [place for place in places if not place[0].startswith(os.path.dirname(__file__))]
    own = [place for place in places if place[0] == places[0][0]]
    where = f" at {os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""
    text = str(raised)
    return _valid(f"it raised {type(raised).__name__}{where}{': ' if text else ''}{text}")


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
