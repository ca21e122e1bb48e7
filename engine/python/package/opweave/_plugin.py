"""How a plugin library is to be loaded."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Plugin:
    """A plugin library, for the `plugins` of a `Predictor`."""

    path: str | os.PathLike[str]
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The plugin's own options, such as an endpoint."""
    _: KW_ONLY
    isolated: bool | None = None
    """Whether it runs in a worker process. `None` leaves that to `CUSTOM_OP_ISOLATION`."""
