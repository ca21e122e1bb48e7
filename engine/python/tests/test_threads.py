"""The GIL, signals, time-outs and priorities."""

import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import HOLD, Line, eventually, fails, nullary, pipeline, predictor, program, unary


def interrupt_on_arrival(line: Line) -> None:
    def interrupt() -> None:
        line.expect("here")
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()


def test_runs_of_several_threads_are_under_way_at_once(line: Line) -> None:
    hold = predictor(HOLD)

    def run(number: int) -> float:
        return float(hold.run({"socket": [line.descriptor], "x": number})["y"][0])

    def be_the_barrier() -> None:
        for _ in range(4):
            line.expect("here")
        for _ in range(4):
            line.let_go()

    with ThreadPoolExecutor(4) as pool:
        barrier, others = pool.submit(be_the_barrier), pool.map(run, [1, 2, 3])
        assert [run(0), *others] == [0, 1, 2, 3]
        barrier.result()


def test_each_thread_gets_its_own_results() -> None:
    nest = predictor(unary("probe.Nest", attrs="depth = 3"))
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda x: nest.run({"x": np.full(9, x, "f4")})["y"][8], range(2000))
        assert list(results) == list(range(3, 2003))


def test_ctrl_c_cancels_a_run_whose_input_lives_on_until_it_ends(line: Line) -> None:
    hold, arrays = predictor(HOLD), [np.ones(1 << 20, "f4")]
    input_alive = weakref.ref(arrays[0])
    interrupt_on_arrival(line)
    with pytest.raises(KeyboardInterrupt):
        hold.run({"socket": [line.descriptor], "x": arrays.pop()})
    line.expect("stop")
    assert input_alive() is not None
    line.let_go()
    line.expect("done")
    eventually(lambda: input_alive() is None)
    line.let_go()
    assert hold.run({"socket": [line.descriptor], "x": [1, 2]})["y"] == 3


def test_ctrl_c_interrupts_a_blocking_operator_that_used_to_be_quick(line: Line) -> None:
    hold, inputs = predictor(HOLD), {"socket": [line.descriptor], "x": [1]}
    for _ in range(20):
        line.let_go()
        hold.run(inputs)
        line.expect("here")
        line.expect("done")
    interrupt_on_arrival(line)
    with pytest.raises(KeyboardInterrupt):
        hold.run(inputs)
    line.expect("stop")
    line.let_go()
    line.expect("done")


def test_ctrl_c_interrupts_a_long_computation_after_quick_ones(line: Line) -> None:
    spin = predictor(unary("witness.Spin", "i64"))
    for _ in range(20):
        spin.run({"x": [line.descriptor]})
    interrupt_on_arrival(line)
    with pytest.raises(KeyboardInterrupt):
        spin.run({"x": [line.descriptor, 0]})
    line.expect("stop")


def test_ctrl_c_interrupts_a_download() -> None:
    program("""
        import signal, threading
        silent_hub, calls = socket.create_server(("127.0.0.1", 0)), []
        os.environ.update(HF_HUB_CACHE="cache", HF_HUB_OFFLINE="0", NO_PROXY="*", no_proxy="*")
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"

        def interrupt():
            calls.append(silent_hub.accept())
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            opweave.Predictor("hf://me/model/model.onnx")
        tasks = Path("/proc/self/task").glob("*/comm")
        assert "opweave-load\\n" in [task.read_text() for task in tasks], "the download ended first"
    """)


def test_quick_runs_come_to_need_no_other_thread() -> None:
    look = predictor(nullary("witness.Look"))
    eventually(lambda: look.run({})["y"][0] == threading.get_native_id())


def test_a_signal_handler_that_raises_nothing_leaves_the_run_alone(line: Line) -> None:
    usual = signal.signal(signal.SIGINT, lambda *_: line.let_go())
    try:
        interrupt_on_arrival(line)
        assert predictor(HOLD).run({"socket": [line.descriptor], "x": [1, 2]})["y"] == 3
        line.expect("done")
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_timeout_ends_a_run_on_any_thread() -> None:
    sleep = predictor(unary("probe.Sleep", attrs="ms = 3600000"))
    with fails("deadline", "deadline passed"):
        sleep.run({"x": 1}, timeout=0.01)
    with ThreadPoolExecutor() as pool, fails("deadline", "deadline passed"):
        pool.submit(sleep.run, {"x": 1}, timeout=0.01).result()


def test_a_higher_priority_goes_first() -> None:
    # `Ring` tells that a run has been pushed, while `Hold` waits for the pool's only thread.
    graph = pipeline("""
        outputs = { pushed = "pushed", y = "y" }
        inputs = { socket = { type = "i64" }, news = { type = "i64" }, x = { type = "f32" } }
        nodes.y = { op = "witness.Hold", inputs = ["socket", "x"] }
        nodes.pushed = { op = "witness.Ring", inputs = ["news"] }
    """)
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        model, news = opweave.Predictor({graph!r}, [WITNESS]), Line()
        lines = dict(normal=Line(), low=Line(), high=Line())
        with ThreadPoolExecutor(3) as pool:
            for priority, line in lines.items():
                inputs = dict(socket=[line.descriptor], news=[news.descriptor], x=0)
                pool.submit(model.run, inputs, priority=priority)
                news.expect("here")
                if priority == "normal":
                    line.expect("here")
            lines["normal"].let_go()
            for priority in "high", "low":
                lines[priority].expect("here")
                lines[priority].let_go()
    """
    program(code, CUSTOM_OP_NUM_THREADS="1")


def test_other_threads_run_while_a_kernel_is_freed():
    program("""
    import threading
    line = Line()
    model = predictor(nullary("witness.Stall", f"socket = {line.descriptor}, at_end = true"))
    threading.Thread(target=lambda: (line.expect("here"), line.let_go())).start()
    del model
    """)


def test_ctrl_c_ends_the_wait_for_a_kernel_that_is_being_created():
    program("""
    import signal, threading
    line = Line()
    interrupt = lambda: (line.expect("here"), os.kill(os.getpid(), signal.SIGINT))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        predictor(nullary("witness.Stall", f"socket = {line.descriptor}, at_end = false"))
    assert predictor(unary("Neg")).run(dict(x=1))["y"] == -1
    """)
