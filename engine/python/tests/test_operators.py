"""Operators that are written in Python, in this process."""

import functools
import gc
import pickle
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np
import opweave
import pytest
from numpy.typing import NDArray
from support import PATIENCE, PROBE, around, eventually, fails, fan, program

F32 = NDArray[np.float32]
X = np.arange(3, dtype=np.float32)


@opweave.operator("test", pure=True)
def scale(x: F32, *, factor: float = 2.0) -> F32:
    return x * factor


@opweave.operator("test")
class RunningSum:
    def __init__(self, start: float = 0.0):
        self.total = np.float32(start)

    def __call__(self, x: F32) -> F32:
        if x < 0:
            raise (KeyError if x == -1 else ValueError)("negative")
        self.total = self.total + x
        return self.total


def test_a_function_stays_a_function_and_is_an_operator():
    assert scale(X).tolist() == opweave.call(scale, X).tolist() == [0, 2, 4]
    assert opweave.call("test.Scale", X, factor=3).tolist() == [0, 3, 6]
    model = around(scale, factor=0.5)
    assert model.run({"x": X})["y"].tolist() == [0, 0.5, 1]
    assert model.outputs[0].dtype == np.float32
    assert pickle.loads(pickle.dumps(model)).run({"x": 4})["y"] == 2
    with fails("invalid_input", "f64"):
        opweave.call(scale, X.astype(float))
    with fails("invalid_input", "facter"):
        opweave.call(scale, X, facter=1)


def test_attributes_arrive_as_they_are_annotated(tmp_path):
    seen = []

    @opweave.operator("test")
    def attributes(
        *,
        count: int,
        rate: float,
        flag: bool,
        mode: Literal["é", "b"],
        blob: bytes,
        sizes: tuple[int, ...],
        words: list[str],
        table: NDArray[np.int64],
        absent: int | None = None,
        guessed=7,
        pair: tuple[int, int] = (0, 0),
        **others,
    ):
        seen.append(dict(locals()))
        return True

    (file := tmp_path / "blob").write_bytes(b"\xff\0")
    given = dict(count=1, rate=2, flag=True, mode="é", blob=file, sizes=[3, 4], words=["a"])
    assert opweave.call(attributes, **given, table=np.eye(2, dtype=int), extra=["x"])
    for wrong, message in ({"mode": "c"}, "one of 'é', 'b'"), ({"pair": [1]}, "needs 2 elements"):
        with fails("invalid_input", message):
            opweave.call(attributes, **given | wrong, table=np.eye(2, dtype=int))
    found = seen[0]
    assert found.pop("pair") == (0, 0)
    assert found.pop("table").tolist() == [[1, 0], [0, 1]]
    more = dict(blob=b"\xff\0", sizes=(3, 4), absent=None, guessed=7, others={"extra": ["x"]})
    assert found == given | more | {"seen": seen}
    assert (type(found["rate"]), type(found["flag"])) == (float, bool)


def test_inputs_may_be_optional_variadic_or_text_and_outputs_several():
    class Parts(NamedTuple):
        upper: NDArray[np.str_]
        count: NDArray[np.uint8]

    @opweave.operator("test")
    def parts(text: NDArray[np.str_], absent: F32 | None = None, *rest: F32) -> Parts:
        assert absent is None and not text.flags.writeable
        return Parts([it.upper() for it in text], len(rest))

    upper, count = opweave.call(parts, ["é", ""], None, X, X)
    assert (upper.tolist(), count, count.dtype) == (["É", ""], 2, np.uint8)
    graph = opweave.Graph()
    graph.node("parts", parts, [graph.constant("text", ["a"])])
    graph.output("y", "parts.count")
    assert opweave.Predictor(graph).run({})["y"] == 0


@pytest.mark.parametrize(
    "source, message",
    [
        ("def f(x, factor: float): pass", "attributes come after `*`"),
        ("def f(x, factor=2.0): pass", "put `*` before it"),
        ("def f(x, *, options: dict): pass", "the attribute `options` must be annotated"),
        ("def f(x) -> list[F32]: pass", "the result must be annotated as an NDArray"),
        ("def f(x: NDArray[np.complex64]): pass", "cannot have elements of"),
        ("def f(x: 'Missing'): pass", "cannot be evaluated"),
        ("def f(x): yield x", "it is a generator"),
        ("class f: pass", "it has none"),
    ],
)
def test_a_signature_that_cannot_serve_is_explained(source, message):
    exec(source, scope := dict(globals()))
    with pytest.raises(TypeError, match="f cannot be an operator") as caught:
        opweave.operator("test")(scope["f"])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "result, message",
    [
        (None, "output `y`: it must be an array, not None"),
        ({"y": X}, "not a dict"),
        ((X, X), "it returned a tuple, but has one output"),
        (X.astype(np.float64), "f64"),
        (X.astype(np.complex64), "complex64"),
        ("text", "string"),
        ([[1.0], [1.0, 2.0]], "inhomogeneous"),
        (np.ma.masked_array(X, [1, 0, 0]), "masked"),
    ],
)
def test_a_wrong_result_is_an_error(result, message):
    @opweave.operator("test")
    def wrong() -> F32:
        return result

    with fails("misuse", message):
        opweave.call(wrong)


def test_a_tuple_must_have_every_output():
    @opweave.operator("test")
    def pair(x) -> tuple[F32, F32]:
        return (x,) * x.size if x.size else x

    assert len(opweave.call(pair, X[:2])) == 2
    for size, found in (0, "a ndarray"), (1, "1 values"), (3, "3 values"):
        with fails("misuse", f"it must return a tuple of 2, not {found}"):
            opweave.call(pair, X[:size])


@pytest.mark.parametrize(
    "exception, kind",
    [
        (ValueError("bad \udcff"), "invalid_input"),
        (NotImplementedError(), "unsupported"),
        (ConnectionError("down"), "unavailable"),
        (TimeoutError(), "deadline"),
        (MemoryError(), "out_of_memory"),
        (KeyError("bug"), "panic"),
        (SystemExit(3), "panic"),
    ],
)
def test_an_exception_is_the_cause_of_the_error(exception, kind):
    @opweave.operator("test")
    def raises(x):
        raise exception

    with pytest.raises(opweave.Error) as caught:
        around(raises).run({"x": X})
    error = caught.value
    assert (error.kind, error.node, error.operator) == (kind, "y", "test.Raises")
    assert f"it raised {type(exception).__name__} at test_operators.py:" in error.message
    assert error.__cause__ is exception
    assert traceback.extract_tb(exception.__traceback__)[-1].name == "raises"


def test_inputs_are_read_only_and_keep_their_values_if_kept():
    kept = []

    @opweave.operator("test")
    def keep(x):
        with pytest.raises(ValueError):
            x[0] = 9
        with pytest.raises(ValueError):
            x.flags.writeable = True
        kept.append(x[1:])
        return x

    graph = opweave.Graph()
    graph.node("direct", keep, [graph.input("x", "f32")])
    graph.output(graph.node("y", keep, [graph.node("negated", "Neg", ["direct"])]))
    model, buffer = opweave.Predictor(graph), X.copy()
    for value in range(20):
        buffer[:] = value
        model.run({"x": buffer})["y"][:] = 99
    del model, buffer
    gc.collect()
    assert [it.tolist() for it in kept] == [[s * v] * 2 for v in range(20) for s in (1, -1)]


def test_an_output_is_unchanged_when_its_array_is_reused():
    buffer = np.zeros(4, np.float32)

    @opweave.operator("test")
    def reuse(x):
        buffer[:] = x
        return buffer[::-2]

    results = [opweave.call(reuse, float(value)) for value in range(3)]
    assert [it.tolist() for it in results] == [[0, 0], [1, 1], [2, 2]]


def test_a_class_has_state_for_each_clone_which_only_a_bug_resets():
    model = around(RunningSum, start=10)
    assert [model.run({"x": 1})["y"] for _ in range(3)] == [11, 12, 13]
    assert model.clone().run({"x": 1})["y"] == 11
    with fails("invalid_input", "negative"):
        model.run({"x": -2})
    assert model.run({"x": 1})["y"] == 14
    with fails("panic", "negative"):
        model.run({"x": -1})
    assert model.run({"x": 1})["y"] == 11


@pytest.mark.parametrize("how, instances", [({"pure": True}, 1), ({"state": "pooled"}, 3)])
def test_instances_are_shared_or_pooled_and_then_freed(how, instances):
    made, barrier = [], threading.Barrier(3, timeout=PATIENCE)

    @opweave.operator("test", **how)
    class Meet:
        def __init__(self):
            made.append(weakref.ref(self))

        def __call__(self, x):
            barrier.wait()
            return x

    model = around(Meet)
    threads = [threading.Thread(target=model.run, args=[{"x": X}]) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(made) == instances and not barrier.broken
    del model
    eventually(lambda: not any(instance() for instance in made))


def test_sixteen_that_wait_overlap():
    barrier = threading.Barrier(16, timeout=PATIENCE)

    @opweave.operator("test")
    def meet(x):
        return np.float32(barrier.wait())

    assert fan(meet, 16).run({"x": 0})["y"] == sum(range(16))
    assert opweave.stats().peak_custom_op_threads == 16


def test_a_newer_function_replaces_an_older_for_new_predictors():
    def version(number):
        return opweave.operator("test", "Version")(lambda x: x + number)

    first, second = around(version(1)), around(version(2))
    assert (first.run({"x": 0})["y"], second.run({"x": 0})["y"]) == (1, 2)
    assert opweave.call("test.Version", 0.0) == 2


def test_a_decorator_around_an_operator_is_part_of_it():
    wrapped = functools.wraps(scale)(lambda x, **attrs: scale(x, **attrs) + 100)
    assert opweave.call(wrapped, [1], factor=3) == 103 and opweave.call(scale, [1]) == 2
    with fails("invalid_input", "both test.Scale"):
        opweave.Predictor(opweave.Graph(), [scale, wrapped])


def test_functions_of_one_name_are_never_confused():
    def adder(number):
        return opweave.operator("test", "Adder")(lambda x: x + number)

    @opweave.operator("test")
    def outer(x):
        return opweave.call(adder(100), opweave.call(adder(10), x))

    def use(number):
        mine = adder(number)
        return {int(opweave.call(mine, 0.0) + around(mine).run({"x": 0})["y"]) for _ in range(40)}

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(use, [1, 2, 3])) == [{2}, {4}, {6}]
    assert around(outer).run({"x": 1})["y"] == 111


def test_a_process_that_an_operator_forks_can_use_the_engine():
    program("""
        @opweave.operator("test")
        def forks(x):
            if (child := os.fork()) == 0:
                os._exit(int(opweave.call("Neg", -7)))
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        assert opweave.call(forks, 0) == 7
    """)


def test_an_operator_sees_its_deadline_pass():
    noticed = threading.Event()

    @opweave.operator("test")
    def patient(x):
        eventually(opweave.is_cancelled)
        noticed.set()
        return x

    with fails("deadline", ""):
        around(patient).run({"x": 0}, timeout=0.2)
    assert noticed.wait(PATIENCE) and not opweave.is_cancelled()


def test_a_nested_failure_keeps_its_origin():
    opweave.load_plugin(PROBE)

    @opweave.operator("test")
    def outer(x):
        return opweave.call("test.RunningSum", x)

    opweave.load_plugin(RunningSum)
    with pytest.raises(opweave.Error) as caught:
        opweave.call(outer, -2.0)
    assert (caught.value.operator, type(caught.value.__cause__)) == ("test.RunningSum", ValueError)


@pytest.mark.parametrize(
    "settings", [{"CUSTOM_OP_NUM_THREADS": "1"}, {"OPWEAVE_ENGINE_TYPE": "naive"}]
)
def test_predictors_and_calls_nest_with_one_thread(settings):
    program(
        """
        import asyncio

        @opweave.operator("test")
        def inner(x):
            return opweave.call("Neg", x)

        @opweave.operator("test")
        class Outer:
            def __init__(self):
                self.model = fan(inner, 3)

            def __call__(self, x):
                y = self.model.run({"x": opweave.call("test.Inner", x)})["y"]
                return asyncio.run(self.model.run_async({"x": y}))["y"]

        opweave.load_plugin(inner)
        assert fan(Outer, 4).run({"x": 1})["y"] == -36
        assert opweave.stats().peak_custom_op_threads <= 1
        """,
        **settings,
    )


@pytest.mark.parametrize("mode", ["threaded", "naive"])
def test_ctrl_c_ends_a_run_and_the_next_works(mode):
    program(
        """
        import signal

        @opweave.operator("test")
        def interrupt(x):
            if x < 0:
                os.kill(os.getpid(), signal.SIGINT)
                eventually(opweave.is_cancelled)
            return x

        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = around(interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": -1})
        assert model.run({"x": 1})["y"] == 1
        eventually(lambda: opweave.stats().pending == 0)
        """,
        OPWEAVE_ENGINE_TYPE=mode,
    )


def test_a_child_runs_operators_that_were_in_flight_as_it_forked():
    program("""
        import asyncio, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        entered, parent = threading.Semaphore(0), os.getpid()

        @opweave.operator("test")
        def plain(x):
            entered.release()
            time.sleep(999 * (os.getpid() == parent))
            return x + 1

        @opweave.operator("test")
        async def later(x):
            entered.release()
            await asyncio.sleep(999 * (os.getpid() == parent))
            return x + 1

        models = [around(plain), around(later)]
        for model in models:
            threading.Thread(target=model.run, args=[{"x": 0}], daemon=True).start()
            entered.acquire()
        if (child := os.fork()) == 0:
            total = sum(model.run({"x": 1})["y"] for model in models)
            sys.exit(int(total + opweave.call("test.Later", 2.0)))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """)


@pytest.mark.parametrize("attempt", range(3))
def test_the_interpreter_exits_with_calls_in_flight(attempt):
    done = program("""
        import asyncio, threading
        began = {kind: threading.Event() for kind in ("busy", "sleepy", "brief", "later")}

        class SlowToGo:
            def __array__(self, *_, **__):
                return __import__("numpy").ones(1, "f")

            def __del__(self, sleep=time.sleep):
                sleep(0.005)

        def operator(kind):
            def plain(x):
                began[kind].set()
                while kind != "brief":
                    time.sleep(0.001) if kind == "sleepy" else None
                return SlowToGo()

            async def later(x):
                began[kind].set()
                return await asyncio.sleep(0.001, x)

            return opweave.operator("test", kind)(later if kind == "later" else plain)

        def repeat(model):
            while True:
                try:
                    model.run({"x": 0})
                except opweave.Error as error:
                    assert error.kind == "cancelled", error

        for model in [fan(operator(kind), 2) for kind in began]:
            threading.Thread(target=repeat, args=[model], daemon=True).start()
        assert all(event.wait(PATIENCE) for event in began.values())
    """)
    assert not done.stderr
