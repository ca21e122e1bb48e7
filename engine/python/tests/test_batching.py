"""`max_batch`."""

import asyncio
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import opweave
import pytest
from numpy.typing import NDArray
from support import PATIENCE, fails, predictor, program

PICK = """
inputs.index = { type = "i64", shape = ["batch"] }
constants.table = { type = "f32", value = [0.5, 1.5, 2.5] }
nodes.y = { op = "Gather", inputs = ["table", "index"] }
"""


def test_tasks_share_batches_and_a_bad_one_fails_alone() -> None:
    sizes, gate = [], threading.Event()

    @opweave.operator("batching", pure=True)
    def halve(x: NDArray[np.float32]) -> NDArray[np.float32]:
        assert gate.wait(PATIENCE)
        sizes.append(len(x))
        if (x < 0).any():
            raise ValueError(f"{x} is negative")
        return x / 2

    graph = opweave.Graph()
    graph.output(graph.node("y", halve, [graph.input("x", "f32", ["batch"])]))
    batched, numbers = opweave.Predictor(graph, max_batch=8), [*range(99), -1]

    async def run_all() -> list:
        tasks = [asyncio.create_task(batched.run_async({"x": [it]})) for it in numbers]
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    *good, bad = asyncio.run(run_all())
    assert [it["y"].tolist() for it in good] == [[it / 2] for it in range(99)]
    assert "[-1.] is negative" in str(bad) and max(sizes) == 8


def test_each_thread_gets_its_own_rows() -> None:
    batched = predictor(PICK, max_batch=4)
    requests = [[it % 3] * (1 + it % 5) for it in range(500)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda it: (batched.run({"index": it})["y"] - 0.5).tolist(), requests)
        assert list(results) == requests


def test_copies_and_forked_children_run() -> None:
    batched = predictor(PICK, max_batch=4)
    for other in batched.clone(), pickle.loads(pickle.dumps(batched)):
        assert other.run({"index": [1]})["y"] == 1.5
    program(f"""
        batched = predictor({PICK!r}, max_batch=4)
        assert batched.run({{"index": [0]}})["y"] == 0.5
        if not os.fork():
            os._exit(int(batched.run({{"index": [2]}})["y"][0] != 2.5))
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("max_batch", [0, -1, 2.0, 1 << 70])
def test_a_bad_size_is_refused(max_batch: int) -> None:
    with fails("invalid_input", "max_batch must be"):
        predictor(PICK, max_batch=max_batch)


def test_a_graph_without_rows_is_refused() -> None:
    with fails("invalid_input", "no rows to divide"):
        predictor(PICK.replace('"batch"', "1"), max_batch=2)


def test_a_caller_that_leaves_may_refill_an_input_that_its_batch_shares() -> None:
    sizes, turns = queue.SimpleQueue(), threading.Semaphore(0)

    @opweave.operator("batching", pure=True)
    def hold(x: NDArray[np.float32]) -> NDArray[np.float32]:
        sizes.put(len(x))
        assert turns.acquire(timeout=PATIENCE)
        return x

    graph = opweave.Graph()
    held = graph.node("held", hold, [graph.input("x", "f32", ["batch"])])
    graph.output(graph.node("y", "Mul", [held, graph.input("w", "f32", [1])]))
    batched = opweave.Predictor(graph, max_batch=1000)

    async def leave() -> list:
        weights = np.full((200, 1), 2, "f4")
        tasks = [asyncio.create_task(batched.run_async({"x": [3], "w": it})) for it in weights]
        await asyncio.sleep(0)
        turns.release()
        while sizes.get() == 1:
            pass
        for task in tasks[:-1]:
            task.cancel()
        await asyncio.wait(tasks[:-1])
        weights[:-1] = 1000
        turns.release(200)
        return (await tasks[-1])["y"].tolist()

    assert asyncio.run(leave()) == [6]
