#!/usr/bin/env python3
"""Compiles each CUDA kernel of the built-ins and the examples to the PTX file beside it.

The PTX is committed, so building opweave needs no CUDA toolkit. It is the same byte for byte
wherever it is made, because the compiler is pinned:

    pip install nvidia-cuda-nvrtc-cu11==11.8.89 nvidia-cuda-nvcc==13.0.88

The second package has the assembler, which only --check needs.
"""

import argparse
import ctypes
import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "src"
EXAMPLES = SOURCES.parent.parent / "plugins" / "examples"
OPTIONS = [
    "--std=c++17",
    "--device-as-default-execution-space",
    f"--include-path={SOURCES}",
]


def least_capability(file: Path) -> int:
    """A file's kernels are launched only on GPUs of this compute capability or later."""
    if file.name.startswith("half_"):
        return 80
    return 61 if file.parent.name == "quantised" else 52


def architectures(ptx: Path) -> list[str]:
    return [f"sm_{max(75, least_capability(ptx))}", "sm_90", "sm_120"]


def locate(package: str, version: str, path: str) -> Path:
    """Finds a file of a pinned wheel, or exits."""
    wheel = next(iter(importlib.metadata.distributions(name=package)), None)
    if wheel is None or wheel.version != version:
        sys.exit(f"a compiler is missing: pip install {package}=={version}")
    return Path(str(wheel.locate_file(path)))


class Nvrtc:
    """NVIDIA's run-time compiler, from the pinned wheel."""

    def __init__(self) -> None:
        folder = locate("nvidia-cuda-nvrtc-cu11", "11.8.89", "nvidia/cuda_nvrtc/lib")
        # The compiler opens this library by its bare name, so it must be loaded already.
        ctypes.CDLL(str(folder / "libnvrtc-builtins.so.11.8"))
        self.library = ctypes.CDLL(str(folder / "libnvrtc.so.11.2"))

    def compile(self, source: Path) -> bytes:
        """Returns the PTX of a file, or exits with the compiler's errors or warnings."""
        program = ctypes.c_void_p()
        text, name = source.read_bytes(), source.name.encode()
        self.call("CreateProgram", ctypes.byref(program), text, name, 0, None, None)
        try:
            target = f"--gpu-architecture=compute_{least_capability(source)}"
            options = (ctypes.c_char_p * (len(OPTIONS) + 1))(*map(str.encode, [*OPTIONS, target]))
            status = self.library.nvrtcCompileProgram(program, len(options), options)
            log = self.read(program, "ProgramLog").decode()
            if status != 0 or log:
                sys.exit(f"{source} does not compile cleanly:\n{log}")
            return self.read(program, "PTX").rstrip() + b"\n"
        finally:
            self.call("DestroyProgram", ctypes.byref(program))

    def read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self.call(f"Get{what}Size", program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        self.call(f"Get{what}", program, text)
        return text.value

    def call(self, function: str, *arguments: object) -> None:
        if status := self.library[f"nvrtc{function}"](*arguments):
            sys.exit(f"nvrtc{function} failed with status {status}")


def assemble(ptx: Path, architecture: str) -> str | None:
    """Returns what is wrong if a file does not assemble, or keeps anything in local memory."""
    ptxas = locate("nvidia-cuda-nvcc", "13.0.88", "nvidia/cu13/bin/ptxas")
    strict = ["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"]
    command = [str(ptxas), f"-arch={architecture}", *strict, "-o", os.devnull, str(ptx)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{ptx} for {architecture}:\n{result.stderr}" if result.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing, and fail if a file differs, or spills registers once assembled",
    )
    check: bool = parser.parse_args().check

    nvrtc = Nvrtc()
    sources = sorted([*SOURCES.rglob("*.cu"), *EXAMPLES.glob("*/src/*.cu")])
    targets = [source.with_suffix(".ptx") for source in sources]
    problems = []
    for source, target in zip(sources, targets, strict=True):
        ptx = nvrtc.compile(source)
        if target.exists() and target.read_bytes() == ptx:
            continue
        if check:
            problems.append(f"{target} is out of date: run {sys.argv[0]}")
        else:
            target.write_bytes(ptx)
            print(f"wrote {target}")
    if check and not problems:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [(ptx, each) for ptx in targets for each in architectures(ptx)]
            found = pool.map(lambda job: assemble(*job), jobs)
            problems = list(filter(None, found))
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
