from typing import Literal, TypeAlias, final

from typing_extensions import CapsuleType

__all__ = [
    "VERSION",
    "Engine",
    "Error",
    "Predictor",
    "close_log",
    "invalid_input",
    "next_record",
]

_Value: TypeAlias = CapsuleType | tuple[list[int], list[bytes]]
_Description: TypeAlias = tuple[str, str | None, list[int | str | None] | None]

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
    ]
    message: str
    node: str | None
    operator: str | None
    plugin: str | None

@final
class Engine:
    def __new__(cls, parent: Engine | None) -> Engine: ...
    def load_plugin(self, path: str, options: list[tuple[str, str]]) -> list[str]: ...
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
    def input_type(self, name: str) -> str: ...
    def clone(self) -> Predictor: ...
    def run(
        self,
        inputs: list[tuple[str, _Value]],
        timeout: float | None,
        priority: str,
        is_main_thread: bool,
    ) -> dict[str, _Value]: ...

def invalid_input(message: str) -> Error: ...
def next_record() -> tuple[int, str, str] | None: ...
def close_log() -> None: ...
