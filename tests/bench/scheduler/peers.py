"""Fetches and builds the contenders, inside Cargo's target directory."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve()
FOLDER = TARGET / "scheduler-bench"

TWO_WORKERS = {
    "OPWEAVE_ENGINE_TYPE": "threaded",
    "OPWEAVE_CPU_THREADS": "2",
    "CUSTOM_OP_NUM_THREADS": "2",
}


class Unavailable(Exception):
    """A contender cannot be had on this machine."""


@dataclass(frozen=True)
class Contender:
    name: str
    binary: Path
    settings: dict[str, str]


def call(*command: str | Path) -> None:
    if shutil.which(command[0]) is None:
        raise Unavailable(f"{command[0]} is not on PATH")
    environment = os.environ | {"CARGO_TARGET_DIR": str(TARGET)}
    if subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr).returncode != 0:
        raise Unavailable(f"`{' '.join(map(str, command[:4]))} ...` failed")


def fetch_taskflow() -> Path:
    """Returns the folder of Taskflow's headers."""
    given = os.environ.get("TASKFLOW_PREFIX")
    prefix = Path(given).resolve() if given else FOLDER / "taskflow"
    if not (prefix / "include/taskflow/taskflow.hpp").exists():
        if given:
            raise Unavailable("TASKFLOW_PREFIX holds no include/taskflow")
        if shutil.which("micromamba") is None:
            raise Unavailable("set TASKFLOW_PREFIX, or put micromamba on PATH")
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel=conda-forge"]
        call("micromamba", "create", *options, "--prefix", prefix, "taskflow=4")
    return prefix / "include"


def fetch_mxnet() -> Path:
    """Returns the wheel's package folder, which holds the library and its headers."""
    unpacked = FOLDER / "mxnet"
    if not unpacked.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
            call(sys.executable, "-m", "pip", "download", *options, "mxnet==1.9.1")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(f"{scratch}/wheel")
            Path(scratch, "wheel").rename(unpacked)
    return unpacked / "mxnet"


def compile_adapter(compiler: str, source: str, *flags: str) -> Path:
    """Compiles an adapter, unless the same command has done so since its sources changed."""
    macros = "".join(flag for flag in flags if flag.startswith("-D") and flag[2:].isalpha())
    binary = FOLDER / "bin" / f"{source}-{compiler}{macros}"
    binary.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-std=c++17", "-O2", "-DNDEBUG", "-Wall", "-pthread"]
    command += [f"{HERE / source}.cpp", "-o", str(binary), *flags]
    sources = [HERE / f"{source}.cpp", *HERE.glob("*.hpp"), *ROOT.glob("engine/capi/include/*")]
    recipe = repr((command, [path.stat().st_mtime_ns for path in sorted(sources)]))
    stamp = binary.with_suffix(".recipe")
    if not (binary.exists() and stamp.exists() and stamp.read_text() == recipe):
        print(f"compiling {binary.name}", file=sys.stderr)
        call(*command)
        stamp.write_text(recipe)
    return binary


def link(folder: Path, library: str) -> list[str]:
    # An RPATH, unlike a RUNPATH, also serves the library's own dependencies.
    return [f"-L{folder}", f"-l{library}", f"-Wl,--disable-new-dtags,-rpath,{folder}"]


def serial() -> Contender:
    return Contender("no engine", compile_adapter("g++", "serial"), {})


def c_library() -> list[str]:
    call("cargo", "build", "--release", "-p", "opweave-capi")
    return [f"-I{ROOT}/engine/capi/include", *link(TARGET / "release", "opweave")]


def bridge() -> list[str]:
    call("cargo", "build", "--release", "-p", "opweave-tests", "--example", "bridge")
    return link(TARGET / "release/examples", "bridge")


def taskflow_headers() -> list[str]:
    return ["-std=c++20", "-isystem", str(fetch_taskflow())]


def opweave() -> Contender:
    return Contender("opweave", compile_adapter("g++", "opweave", *c_library()), TWO_WORKERS)


def blocking() -> Contender:
    binary = compile_adapter("g++", "opweave", "-DBLOCKING", *c_library())
    return Contender("opweave, blocking", binary, TWO_WORKERS)


def scoped() -> Contender:
    return Contender("opweave, scoped", compile_adapter("g++", "scoped", *bridge()), TWO_WORKERS)


def taskflow() -> Contender:
    return Contender("Taskflow", compile_adapter("g++", "taskflow", *taskflow_headers()), {})


def wide_graphs() -> list[Contender]:
    theirs = compile_adapter("g++", "wide", "-DTASKFLOW", *taskflow_headers())
    ours = compile_adapter("g++", "wide", *bridge())
    return [Contender("opweave", ours, TWO_WORKERS), Contender("Taskflow", theirs, {})]


def libgomp() -> Contender:
    binary = compile_adapter("g++", "openmp", "-fopenmp")
    return Contender("GCC OpenMP", binary, {"OMP_NUM_THREADS": "2"})


def libomp() -> Contender:
    binary = compile_adapter("clang++", "openmp", "-fopenmp")
    return Contender("LLVM OpenMP", binary, {"OMP_NUM_THREADS": "2", "OMP_PROC_BIND": "true"})


def mxnet() -> Contender:
    package = fetch_mxnet()
    flags = ["-D_GLIBCXX_USE_CXX11_ABI=0", "-DMSHADOW_STAND_ALONE=1", "-DMSHADOW_USE_F16C=0"]
    flags += ["-isystem", f"{package}/include", *link(package, "mxnet")]
    settings = {"OMP_NUM_THREADS": "1", "MXNET_CPU_WORKER_NTHREADS": "2"}
    return Contender("MXNet", compile_adapter("g++", "mxnet", *flags), settings)


BUILDERS: dict[str, Callable[[], Contender]] = {
    build.__name__: build for build in (opweave, blocking, scoped, taskflow, libomp, libgomp, mxnet)
}
FETCHERS: dict[str, Callable[[], Path]] = {"taskflow": fetch_taskflow, "mxnet": fetch_mxnet}
