from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, final

from typing_extensions import CapsuleType

__all__ = [
    "VERSION",
    "Engine",
    "Error",
    "Offer",
    "Predictor",
    "close_log",
    "invalid_input",
    "next_record",
    "serve_if_worker",
    "set_default_worker",
    "unsupported",
]

_Strings: TypeAlias = tuple[list[int], list[bytes]]
_Value: TypeAlias = CapsuleType | _Strings | list[_Value] | dict[str, _Value] | None
_Narrow: TypeAlias = tuple[str, CapsuleType]
_Map: TypeAlias = dict[int | str, object]
_Output: TypeAlias = CapsuleType | _Strings | _Narrow | list[_Output] | _Map | None
_Description: TypeAlias = tuple[str, list[str], list[int | str | None] | None]

VERSION: str

class Error(Exception):
    kind: Literal[
        "invalid_input",
        "unsupported",
        "unavailable",
        "deadline",
        "cancelled",
        "overloaded",
        "out_of_memory",
        "device",
        "panic",
        "misuse",
        "crashed",
    ]
    message: str
    node: str | None
    operator: str | None
    plugin: str | None

@final
class Engine:
    def __new__(cls, parent: Engine | None) -> Engine: ...
    def load_plugin(
        self, path: str, options: list[tuple[str, str]], isolated: bool | None
    ) -> list[str]: ...
    def predictor(
        self, graph: str, math_threads: int | None, device: str | None, seed: int
    ) -> tuple[Predictor, list[str]]: ...
    def inherit(self, predictor: Predictor, child: int) -> Predictor: ...
    def check_device(self, device: str | None) -> None: ...
    def write_profile(self) -> None: ...

@final
class Predictor:
    def inputs(self) -> list[_Description]: ...
    def outputs(self) -> list[_Description]: ...
    def input_types(self, name: str) -> list[str]: ...
    def clone(self) -> Predictor: ...
    def run(
        self,
        given: Mapping[str, object],
        are_prepared: bool,
        timeout: float | None,
        priority: str,
        is_main_thread: bool,
    ) -> dict[str, Any] | None: ...

@final
class Offer:
    def __new__(cls, capsule: CapsuleType) -> Offer: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: object = None,
        dl_device: object = None,
        copy: object = None,
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def invalid_input(message: str) -> Error: ...
def unsupported(message: str) -> Error: ...
def next_record() -> tuple[int, str, str] | None: ...
def close_log() -> None: ...
def set_default_worker(command: list[str]) -> None: ...
def serve_if_worker() -> bool: ...
