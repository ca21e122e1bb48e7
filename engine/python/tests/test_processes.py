"""Pickling, `multiprocessing`, and leaving the interpreter."""

import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import opweave
import pytest
from support import PATIENCE, PROBE, Array, fails, pipeline, predictor, program, unary

# Work for both pools, and for a thread of the plugin's own.
BUSY = """
inputs.x.type = "f32"
nodes.later = { op = "probe.SleepAsync", inputs = ["x"], attrs = { ms = 1 } }
nodes.nested = { op = "probe.Nest", inputs = ["x"], attrs = { depth = 5 } }
nodes.y = { op = "Add", inputs = ["later", "nested"] }
"""


def test_a_pickle_survives_a_change_of_folder(tmp_path: Path) -> None:
    (tmp_path / "elsewhere").mkdir()
    model = opweave.Predictor(os.path.relpath(pipeline(BUSY)), [os.path.relpath(PROBE)])
    os.chdir("elsewhere")
    code = f"import pickle; print(pickle.loads({pickle.dumps(model)!r}).run(dict(x=1))['y'])"
    assert program(code).stdout == "7.0\n"


def test_a_pickle_holds_the_options_in_effect() -> None:
    pickled = program("""
        import pickle
        outputs = 'outputs = { text = "text", look = "look" }\\n'
        nodes = 'nodes = { text.op = "witness.Greet", look.op = "witness.Look" }'
        graph = pipeline(outputs + nodes)
        opweave.Predictor(graph, [(WITNESS, {"greeting": "hej"})])
        model = opweave.Predictor(graph, [WITNESS], math_threads=1, seed=9)
        print(pickle.dumps(model), model.run({})["look"][1:].tolist(), sep=", ")
    """)
    program(f"""
        import pickle
        pickled, budget_and_seed = {pickled.stdout}
        outputs = pickle.loads(pickled).run(dict())
        assert outputs["text"] == "hej" and outputs["look"][1:].tolist() == budget_and_seed
    """)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_predictors_results_and_errors_cross_a_pool(method: str, tmp_path: Path) -> None:
    gone = predictor(unary("Neg"))
    next(tmp_path.glob("*.toml")).unlink()
    model, failing = predictor(BUSY), predictor(unary("probe.Fail"))
    model.run({"x": 0})
    with multiprocessing.get_context(method).Pool(2) as pool:
        results = pool.map_async(model.run, [{"x": x} for x in range(8)]).get(PATIENCE)
        assert [outputs["y"] for outputs in results] == [2 * x + 5 for x in range(8)]
        with fails("unavailable", "as requested"):
            pool.apply_async(failing.run, [{"x": 0}]).get(PATIENCE)
        with fails("invalid_input", "No such file"):
            pool.apply_async(gone.run, [{"x": 0}]).get(PATIENCE)


def test_a_forked_child_uses_what_it_inherited_from_warm_pools() -> None:
    loader, x = predictor(BUSY), np.arange(100_000, dtype="f4")
    # It counts on a plugin that another predictor loaded.
    models = [loader, opweave.Predictor(pipeline(BUSY))]

    def child(outputs: list[Array], generations: int) -> None:
        expected = outputs.pop().copy()
        for model in models[1], models[0].clone(), models[0]:
            assert np.array_equal(model.run({"x": x}, timeout=PATIENCE)["y"], expected)
        fork(generations - 1)

    def fork(generations: int) -> None:
        if generations:
            outputs = [model.run({"x": x}, timeout=PATIENCE)["y"] for model in models]
            process = multiprocessing.get_context("fork").Process(
                target=child, args=(outputs, generations)
            )
            process.start()
            process.join(PATIENCE)
            process.kill()
            assert process.exitcode == 0

    for _ in range(10):
        fork(generations=2)


def test_plugins_shut_down_at_exit_but_not_at_that_of_a_forked_child() -> None:
    program("""
        plugin = WITNESS, {"farewell": "farewell.txt"}
        model = opweave.Predictor(pipeline(nullary("witness.Count")), [plugin])
        y = model.run({})["y"]
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0 and not os.path.exists("farewell.txt")
    """)
    assert Path("farewell.txt").read_text() == "shut down"


def test_the_profile_is_written_at_exit() -> None:
    program('predictor(nullary("witness.Count")).run({})', OPWEAVE_PROFILE="trace.json")
    assert "y (witness.Count)" in Path("trace.json").read_text()


def test_the_profile_is_written_at_exit_while_a_daemon_thread_has_a_predictor() -> None:
    code = """
        import threading
        model = predictor(nullary("witness.Count"))
        model.run({})
        threading.Thread(target=lambda _: time.sleep(PATIENCE), args=[model], daemon=True).start()
    """
    program(code, OPWEAVE_PROFILE="trace.json")
    assert "y (witness.Count)" in Path("trace.json").read_text()


def test_exit_does_not_wait_for_an_operator_that_ignores_its_cancellation() -> None:
    code = """
        import signal, threading, numpy as np
        predictor(nullary("witness.Count")).run({})
        line, hold = Line(), predictor(HOLD)
        kept = os.dup(line._ours.fileno())
        interrupt = lambda: (line.expect("here"), os.kill(os.getpid(), signal.SIGINT))
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            hold.run({"socket": [line.descriptor], "x": np.ones(1000, "f4")})
    """
    program(code, OPWEAVE_PROFILE="trace.json")
    assert "y (witness.Count)" in Path("trace.json").read_text()


@pytest.mark.parametrize("engine_type", ["threaded", "naive"])
@pytest.mark.parametrize("attempt", range(5))
def test_exit_is_clean_while_threads_run_log_and_fail(attempt: int, engine_type: str) -> None:
    code = f"""
        import contextlib, logging, threading, numpy as np
        logging.getLogger("opweave").addHandler(logging.FileHandler(os.devnull))
        started = threading.Barrier(6)

        def run_for_ever(model, timeout):
            for number in range(1 << 60):
                inputs = dict.fromkeys([x.name for x in model.inputs], np.ones(1000, "f4"))
                with contextlib.suppress(opweave.Error):
                    model.run(inputs, timeout=timeout)
                if number == {attempt}:
                    started.wait()

        others = unary("Identity"), unary("probe.Fail"), nullary("witness.Say")
        jobs = [({BUSY!r}, 0.0005), ({BUSY!r}, None), *((body, None) for body in others)]
        for body, timeout in jobs:
            arguments = predictor(body), timeout
            threading.Thread(target=run_for_ever, args=arguments, daemon=True).start()
        started.wait()
    """
    assert program(code, OPWEAVE_ENGINE_TYPE=engine_type).stderr == ""


def test_a_forked_child_has_its_parents_model_and_code_whatever_became_of_their_files() -> None:
    program("""
        import shutil
        shutil.copy(PROBE, "probe.so")
        file = Path(pipeline(unary("probe.Identity")))
        model = opweave.Predictor(file, ["probe.so"])
        for change in lambda: os.replace(pipeline(unary("Neg")), file), file.unlink:
            change()
            if os.fork() == 0:
                Path("probe.so").unlink(missing_ok=True)
                os._exit(int(model.run({"x": 3})["y"] != 3))
            assert os.wait()[1] == 0
    """)


def test_forked_children_draw_different_numbers() -> None:
    printed = program("""
        model = predictor('''
            inputs.x.type = "f32"
            constants.on = { type = "bool", value = true }
            nodes.y = { op = "Dropout", inputs = ["x", "", "on"] }
        ''')
        for _ in range(3):
            if os.fork() == 0:
                print(model.run({"x": [1] * 64})["y"].tolist(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    assert len(set(printed.stdout.splitlines())) == 3


@pytest.mark.parametrize("changes_first", [False, True])
def test_a_pickle_whose_files_have_changed_is_refused(changes_first: bool) -> None:
    inner = Path(pipeline(unary("Neg")))
    model = predictor(f'inputs.x.type = "f32"\nnodes.y = {{ model = "{inner}", inputs = ["x"] }}')
    pickled = b"" if changes_first else pickle.dumps(model)
    os.replace(pipeline(unary("Abs")), inner)
    with fails("invalid_input", f"{inner} has changed"):
        pickle.loads(pickled or pickle.dumps(model)).run({"x": 1})


@pytest.mark.parametrize(
    ("option", "secret"), [("whisper", "hunter2"), ("greeting", "redis://:hunter2@localhost")]
)
def test_a_pickle_holds_no_secret(option: str, secret: str) -> None:
    make = """
        import pickle
        plugin = WITNESS, {os.environ["OPTION"]: os.environ["VALUE"]}
        model = opweave.Predictor(pipeline(nullary("witness.Greet")), [plugin])
        Path("pickle").write_bytes(pickle.dumps(model))
        assert pickle.loads(pickle.dumps(model)).run({})["y"].item() == os.environ["SECRET"]
    """
    use = """
        import pickle
        try:
            print(pickle.loads(Path("pickle").read_bytes()).run({})["y"].item())
        except opweave.Error as error:
            print(error)
    """
    for value, expected in (secret, "give it as `env:NAME`"), ("env:SECRET", secret):
        program(make, OPTION=option, VALUE=value, SECRET=secret)
        assert b"hunter2" not in Path("pickle").read_bytes()
        assert expected in program(use, SECRET=secret).stdout
