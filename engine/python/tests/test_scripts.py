"""Python files as plugins: in this process, in workers, and from the command."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import LIBRARIES, PATIENCE, program

HEAD = "import asyncio, os, time\nimport numpy as np, opweave\nfrom numpy.typing import NDArray\n"
OPS = """
    from helpers import OFFSET

    @opweave.operator("s")
    def pid(x):
        return np.float32(os.getpid())

    @opweave.operator("s")
    async def later(x):
        return await asyncio.sleep(0, x + OFFSET)

    @opweave.operator("s")
    class Previous:
        last = np.float32(0)

        def __call__(self, x):
            last, self.last = self.last, x
            return last

    @opweave.operator("s")
    def nests(x):
        graph = opweave.Graph()
        graph.output(graph.node("y", "Neg", [graph.input("x", "f32")]))
        return opweave.Predictor(graph).run({"x": opweave.call("s.Later", x)})["y"]

    @opweave.operator("s")
    def fault(x):
        return os.abort() if x < 0 else x if x else {}["key"]
"""


def script(body, name="ops.py"):
    Path("helpers.py").write_text("OFFSET = 10")
    Path(name).write_text(HEAD + textwrap.dedent(body))


def command(*arguments, **environment):
    return subprocess.run(
        [LIBRARIES / "opweave", *arguments],
        env={**os.environ, "CUSTOM_OP_PYTHON": sys.executable, **environment},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_a_file_gives_the_same_in_this_process_and_in_a_worker(isolation):
    script(OPS)
    program(
        f"""
        assert (opweave.call("s.Pid", 0) == os.getpid()) == {isolation == "none"}
        assert opweave.call("s.Later", 1) == 11 and opweave.call("s.Nests", 1.0) == -11
        model = around("s.Previous")
        assert [model.run(dict(x=x))["y"] for x in (1, 2, 3)] == [0, 1, 2]
        with pytest.raises(opweave.Error, match="it raised KeyError at ops.py:") as caught:
            opweave.call("s.Fault", 0)
        assert "in fault" in "".join(__import__("traceback").format_exception(caught.value))
        if (child := os.fork()) == 0:
            sys.exit(int(model.run(dict(x=4))["y"] + opweave.call("s.Later", 1)))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11
        """,
        CUSTOM_OP_PATH="ops.py",
        CUSTOM_OP_ISOLATION=isolation,
        CUSTOM_OP_NUM_THREADS="1",
    )


def test_an_isolated_file_crashes_alone_and_runs_in_several_workers():
    script(OPS + "\n    open(f'imported {os.getpid()}', 'w').close()")
    program(
        """
        opweave.load_plugin(opweave.Plugin("ops.py", isolated=True))
        with fails("crashed", "SIGABRT"):
            opweave.call("s.Fault", -1)
        assert opweave.call("s.Fault", 1) == 1 and opweave.stats().worker_restarts == 1
        graph = opweave.Graph()
        graph.input("x", "f32")
        for at in range(8):
            graph.output(graph.node(f"pid{at}", "s.Pid", ["x"]))
        model = opweave.Predictor(graph, ["ops.py"])
        eventually(lambda: len({int(pid) for pid in model.run(dict(x=0)).values()}) == 2)
        assert not os.path.exists(f"imported {os.getpid()}")
        """,
        OPWEAVE_CPU_THREADS="2",
    )


@pytest.mark.parametrize("isolated", [False, True])
def test_a_replaceable_file_serves_old_and_new_predictors(isolated):
    script("@opweave.operator('s')\ndef version(x): return x + 1")
    program(f"""
        plugin = opweave.Plugin("ops.py", isolated={isolated}, replaceable=True)
        def load():
            return opweave.Predictor(pipeline(unary("s.Version")), [plugin])
        old, file = load(), Path("ops.py")
        file.write_text(file.read_text().replace("+ 1", "+ 2"))
        new = load()
        file.write_text("def broken(")
        with pytest.raises(opweave.Error, match="SyntaxError"):
            load()
        assert (old.run(dict(x=0))["y"], new.run(dict(x=0))["y"]) == (1, 2)
        assert opweave.call("s.Version", 0) == 2
    """)


@pytest.mark.parametrize("setting", ["", "link.py"])
def test_a_file_runs_once_and_may_use_the_engine_as_it_loads(setting):
    script("""
        print("loaded")
        negate = opweave.operator("s", "Negate")(lambda x: -x)

        @opweave.operator("s")
        class Outer:
            def __init__(self):
                graph = opweave.Graph()
                graph.output(graph.node("y", negate, [graph.input("x", "f32")]))
                self.model = opweave.Predictor(graph)

            def __call__(self, x):
                return self.model.run({"x": opweave.call(negate, x)})["y"] + 1

        assert opweave.call(Outer, 1.0) == 2
    """)
    Path("link.py").symlink_to("ops.py")
    code = "opweave.load_plugin('link.py'); assert opweave.call('s.Outer', 2.0) == 3"
    assert program(code, CUSTOM_OP_PATH=setting).stdout == "loaded\n"


def test_two_files_never_share_a_module_by_its_name():
    script(OPS)
    Path("other").mkdir()
    os.chdir("other")
    script("from helpers import OFFSET\nadd = opweave.operator('t', 'Add')(lambda x: x + OFFSET)")
    Path("helpers.py").write_text("OFFSET = 20")
    program("""
        opweave.load_plugin("../ops.py")
        with fails("invalid_input", "helpers.py; rename one, or isolate"):
            opweave.load_plugin("ops.py")
        opweave.load_plugin(opweave.Plugin("ops.py", isolated=True))
        assert opweave.call("t.Add", 1) == 21
    """)


def test_a_new_project_runs_and_passes_the_check():
    assert command("new", "my-ops", "--lang", "python").returncode == 0
    os.chdir("my-ops")
    # As an editor on Windows saves it.
    Path("ops.py").write_text(Path("ops.py").read_text(), "utf-8-sig", newline="\r\n")
    done = command("run", "pipeline.toml", "--plugin", "ops.py")
    assert done.returncode == 0 and "words: i64" in done.stdout, done.stderr
    assert "\n1 ok, 0 with warnings" in command("check", "ops.py").stdout


def test_the_check_finds_the_faults_of_python_operators():
    script("""
        Text, F32, hoard = NDArray[np.str_], NDArray[np.float32], []

        @opweave.operator("s")
        def cuts(x: Text) -> Text:
            return [it.encode()[:3].decode() for it in x.flat]

        @opweave.operator("s")
        def leaks(x: F32) -> F32:
            hoard.append(bytearray(1 << 20))
            return x

        @opweave.operator("s")
        def square_grad(x: F32, y: F32, dy: F32) -> F32:
            if x.shape != dy.shape:
                raise ValueError("the shapes differ")
            return x * dy

        @opweave.operator("s", backward=square_grad)
        def square(x: F32) -> F32:
            return x * x

        @opweave.operator("s", examples=[opweave.Example([["é"]], [["b"]], attrs={"end": "!"})])
        def misstated(x: Text, *, end: str) -> Text:
            return x + end

        @opweave.operator("s", examples=[opweave.Example([1.0], fails="invalid_input")])
        def succeeds(x: F32) -> F32:
            return x

        @opweave.operator("s")
        def in_place(x: F32) -> F32:
            x *= 2
            return x

        @opweave.operator("s", pure=True)
        def drifts(x: F32) -> F32:
            return x + np.float32(np.random.rand())
    """)
    done = command("check", "ops.py")
    assert done.returncode == 1
    for finding in [
        "FAULT    s.Cuts: it mishandles multi-byte characters: it raised UnicodeDecodeError",
        "FAULT    s.Leaks: it leaks about 10",
        "FAULT    s.Square: its backward operator `SquareGrad` gives",
        "FAULT    s.Drifts: it is declared pure",
        "FAULT    s.Misstated: ",
        "FAULT    s.Succeeds: ",
        "FAULT    s.InPlace: ",
        "ok       s.SquareGrad",
    ]:
        assert finding in done.stdout, done.stdout


@pytest.mark.parametrize(
    "body, environment, message",
    [
        ("import absent", {}, "it raised ModuleNotFoundError at ops.py:4"),
        ("x x", {}, "it raised SyntaxError: invalid syntax (ops.py, line 4)"),
        ("x = 1", {}, "it has no function or class with @opweave.operator"),
        ("x = 1", {"CUSTOM_OP_PYTHON": "/absent/python"}, "CUSTOM_OP_PYTHON"),
    ],
)
def test_the_command_says_why_a_file_does_not_load(body, environment, message):
    script(body)
    done = command("ops", "--plugin", "ops.py", **environment)
    assert done.returncode == 2 and message in done.stderr, done.stderr
