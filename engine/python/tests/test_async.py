"""Awaiting runs, and operators that are `async`."""

import asyncio
import os
import threading

import numpy as np
import opweave
import pytest
from support import HOLD, PATIENCE, around, fails, fan, predictor, program, unary


def test_runs_are_awaited_together_on_any_loop():
    numbers, texts = predictor(unary("Neg")), predictor(unary("Identity", "string"))

    async def main():
        results = await asyncio.gather(*(numbers.run_async({"x": [at]}) for at in range(2000)))
        assert [it["y"][0] for it in results] == [-at for at in range(2000)]
        assert (await texts.run_async({"x": ["é"]}))["y"].tolist() == ["é"]
        with fails("invalid_input", "`z`"):
            await numbers.run_async({"z": 1})

    asyncio.run(main())
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        asyncio.run(numbers.run_async({"x": 1}))
    assert len(os.listdir("/proc/self/fd")) < before + 20


def test_the_loop_goes_on_while_a_run_waits(line):
    async def main():
        run = asyncio.create_task(
            predictor(HOLD).run_async({"socket": [line.descriptor], "x": [5]})
        )
        await asyncio.to_thread(line.expect, "here")
        assert not run.done() and opweave.stats().pending == 1
        line.let_go()
        assert (await run)["y"] == 5

    asyncio.run(main())


@pytest.mark.parametrize("by_timeout", [False, True])
def test_cancelling_the_task_cancels_the_run_and_its_operator(by_timeout):
    began, cancelled = threading.Event(), threading.Event()

    @opweave.operator("test")
    async def forever(x):
        began.set()
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    async def main():
        timeout = 0.5 if by_timeout else None
        task = asyncio.create_task(around(forever).run_async({"x": 0}, timeout=timeout))
        assert await asyncio.to_thread(began.wait, PATIENCE)
        with fails("deadline", "") if by_timeout else pytest.raises(asyncio.CancelledError):
            by_timeout or task.cancel()
            await task

    asyncio.run(main())
    assert cancelled.wait(PATIENCE)


def test_a_thousand_async_calls_hold_no_thread():
    program("""
        import asyncio
        waiting, threads, everyone = [], [], asyncio.Event()

        @opweave.operator("test")
        async def meet(x):
            waiting.append(x)
            if len(waiting) == 1000:
                threads.append(opweave.stats().peak_custom_op_threads)
                everyone.set()
            await everyone.wait()
            return x

        assert fan(meet, 1000).run({"x": 1})["y"] == 1000
        assert threads == [0]
    """)


def test_an_async_operator_fails_like_another():
    @opweave.operator("test")
    async def faulty(x):
        await asyncio.sleep(0)
        return None if x else {}["key"]

    with fails("misuse", "not None"):
        opweave.call(faulty, 1)
    with pytest.raises(opweave.Error, match="it raised KeyError at test_async.py") as caught:
        opweave.call(faulty, 0)
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_async_operator_awaits_a_run_and_may_not_block():
    @opweave.operator("test")
    async def inner(x):
        return x + 1

    model = around(inner)

    @opweave.operator("test")
    async def outer(x):
        with fails("misuse", "run_async"):
            model.run({"x": x})
        with fails("misuse", "to_thread"):
            opweave.call("Neg", x)
        return (await model.run_async({"x": x}))["y"]

    assert fan(outer, 3).run({"x": 1})["y"] == 6


def test_an_async_class_sees_its_calls_one_by_one_and_in_order():
    @opweave.operator("test")
    class Log:
        def __init__(self):
            self.seen = []

        async def __call__(self, x):
            await asyncio.sleep(0.001 * (x % 3))
            self.seen.append(x)
            return np.stack(self.seen)

    async def main():
        model = around(Log)
        return await asyncio.gather(*(model.run_async({"x": at}) for at in range(20)))

    assert asyncio.run(main())[-1]["y"].tolist() == list(range(20))
