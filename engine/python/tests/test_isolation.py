"""Plugins in worker processes. An engine has a plugin in one way, so each test is a program."""

import subprocess
import sys

from support import program

CRASH = """
    import os, pickle, signal, time
    graph = pipeline(unary("probe.Crash"))
    model = opweave.Predictor(graph, [opweave.Plugin(PROBE, isolated=True)])
"""


def test_a_crash_is_an_error_and_the_next_run_works():
    program(f"""{CRASH}
    with fails("crashed", "SIGSEGV"):
        model.run(dict(x=-1))
    assert model.run(dict(x=2))["y"] == 2
    with fails("invalid_input", "already loaded, isolated"):
        opweave.Predictor(graph, [opweave.Plugin(PROBE, isolated=False)])
    """)


def test_a_pickle_and_a_fork_get_workers_of_their_own():
    pickled = program(f"""{CRASH}
    if (child := os.fork()) == 0:
        with fails("crashed", "SIGSEGV"):
            model.run(dict(x=-1))
        sys.exit(int(model.run(dict(x=5))["y"]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    assert model.run(dict(x=2))["y"] == 2
    print(pickle.dumps(model))
    """)
    program(f"""
    import pickle
    with fails("crashed", "SIGSEGV"):
        pickle.loads({pickled.stdout.strip()}).run(dict(x=-1))
    """)


def test_ctrl_c_ends_a_hung_run_and_spares_the_worker():
    done = program(
        """
        import signal, threading
        os.setpgid(0, 0)
        model = opweave.Predictor(pipeline(unary("probe.Hang")), [PROBE])
        threading.Timer(0.2, os.killpg, (0, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model.run(dict(x=-1))
        assert model.run(dict(x=1))["y"] == 1
        """,
        CUSTOM_OP_ISOLATION="process",
    )
    assert "SIGINT" not in done.stderr


def test_options_reach_the_worker_and_stay_out_of_the_repr():
    program("""
    plugin = opweave.Plugin(WITNESS, {"greeting": "hej"}, isolated=True)
    assert "hej" not in repr(plugin)
    assert opweave.Predictor(pipeline(nullary("witness.Greet")), [plugin]).run({})["y"] == "hej"
    """)


def test_the_module_says_what_it_is_for():
    done = subprocess.run([sys.executable, "-m", "opweave"], capture_output=True, text=True)
    assert done.returncode == 1 and "worker process" in done.stderr
