from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, final

from numpy.typing import NDArray
from typing_extensions import CapsuleType

__all__ = [
    "VERSION",
    "Bell",
    "Call",
    "Engine",
    "Error",
    "GpuArray",
    "Job",
    "Offer",
    "PendingRun",
    "Predictor",
    "close_log",
    "error",
    "is_cancelled",
    "is_in_isolated_operator",
    "is_in_operator",
    "leave_operator",
    "next_record",
    "refuse_calls",
    "serve_if_worker",
    "set_default_worker",
    "set_script_loader",
]

_Strings: TypeAlias = tuple[list[int], list[bytes]]
_Value: TypeAlias = CapsuleType | GpuArray | _Strings | list[_Value] | dict[str, _Value] | None
_Narrow: TypeAlias = tuple[str, CapsuleType]
_Map: TypeAlias = dict[int | str, object]
_Output: TypeAlias = CapsuleType | GpuArray | _Strings | _Narrow | list[_Output] | _Map | None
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
    def custom_op_path(self) -> list[str]: ...
    def isolates_by_default(self) -> bool: ...
    def load_custom_op_path(self) -> None: ...
    def load_plugin(
        self, path: str, options: list[tuple[str, str]], isolated: bool | None, replaceable: bool
    ) -> list[str]: ...
    def register(self, name: str, plugin: str, definition: object) -> None: ...
    def describe(self, name: str) -> dict[str, Any]: ...
    def stats(self) -> dict[str, Any]: ...
    def predictor(
        self,
        graph: str,
        sizes: tuple[int | None, int],  # math_threads and max_batch
        device: tuple[str | None, list[str]],  # with the outputs that stay there
        seed: int,
        outputs: list[str] | None,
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
    def run_job(
        self, arguments: Mapping[str, object], given: Mapping[str, object]
    ) -> tuple[int, int, int]: ...
    def start(
        self, given: Mapping[str, object], timeout: float | None, priority: str
    ) -> PendingRun: ...

@final
class PendingRun:
    def poll(self, bell: Bell, number: int) -> dict[str, Any] | None: ...
    def close(self) -> None: ...

@final
class Call:
    def __new__(
        cls,
        engine: Engine | None,
        operator: str,
        inputs: list[_Value],
        attrs: list[tuple[str, object]],
        outputs: int | None,
        opset: int | None,
    ) -> Call: ...
    def wait(self) -> list[_Output]: ...

@final
class Bell:
    def __new__(cls) -> Bell: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int | Job]: ...

@final
class Job:
    @property
    def number(self) -> int: ...
    def start(self) -> Awaitable[object]: ...
    def finish(self, returned: object) -> None: ...
    def fail(self, exception: BaseException) -> None: ...

@final
class GpuArray:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    def numpy(self) -> NDArray[Any]: ...
    def __copy__(self) -> GpuArray: ...
    def __deepcopy__(self, _memo: object) -> GpuArray: ...
    def __array__(self, *_arguments: object, **_keywords: object) -> NoReturn: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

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

def error(kind: str, message: str) -> Error: ...
def is_cancelled() -> bool: ...
def is_in_operator() -> bool: ...
def is_in_isolated_operator() -> bool: ...
def leave_operator() -> None: ...
def refuse_calls() -> None: ...
def set_script_loader(loader: Callable[[str, bytes], Sequence[object]]) -> None: ...
def next_record() -> tuple[int, str, str] | None: ...
def close_log() -> None: ...
def set_default_worker(command: list[str]) -> None: ...
def serve_if_worker() -> bool: ...
