"""Offers `opweave serve` ten times what it can do on the text example, and reports what happens."""

import argparse
import asyncio
import re
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import contest
import numpy as np
from contest import heading, row
from server import MAX_BATCH, cases

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Clients:
    """Each request takes an idle connection or a new one, so none waits for another's answer."""

    def __init__(self, port: int, bodies: list[str]) -> None:
        head = "POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: {}\r\n\r\n"
        self.port, self.requests = port, [(head.format(len(it)) + it).encode() for it in bodies]
        self.idle: list[Connection] = []
        self.milliseconds: dict[int, list[float]] = defaultdict(list)

    async def ask(self, number: int) -> None:
        idle = self.idle
        reader, writer = (
            idle.pop() if idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        start = time.perf_counter()
        writer.write(self.requests[number % len(self.requests)])
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        self.milliseconds[int(head[9:12])].append((time.perf_counter() - start) * 1e3)
        idle.append((reader, writer))

    async def capacity(self) -> float:
        async def client(first: int) -> None:
            for number in range(first, 1024, 32):
                await self.ask(number)

        start = time.perf_counter()
        await asyncio.gather(*map(client, range(32)))
        return len(self.milliseconds.pop(200)) / (time.perf_counter() - start)

    async def offer(self, rate: float, seconds: float) -> None:
        start, sent = time.perf_counter(), 0
        async with asyncio.TaskGroup() as tasks:
            while (passed := time.perf_counter() - start) < seconds:
                for number in range(sent, sent := int(passed * rate)):
                    tasks.create_task(self.ask(number))
                await asyncio.sleep(0.002)


async def measure(pid: int, clients: Clients, timeout: str, seconds: int) -> None:
    def mebibytes() -> str:
        status = Path(f"/proc/{pid}/status").read_text()
        return f"{int(re.findall(r'VmRSS:[^0-9]+([0-9]+)', status)[0]) / 1024:.0f}"

    capacity, memory = await clients.capacity(), []
    load = asyncio.create_task(clients.offer(10 * capacity, seconds))
    for _ in range(3):
        await asyncio.sleep(seconds / 3)
        memory.append(mebibytes())
    await load
    answered, refused = clients.milliseconds.pop(200), clients.milliseconds.pop(429)
    late = len(clients.milliseconds.pop(504, []))
    assert not clients.milliseconds, f"unexpected statuses: {list(clients.milliseconds)}"
    counts = f"{capacity:.0f}", str(len(answered)), str(len(refused)), str(late)
    refusals = " and ".join(f"{it:.1f}" for it in np.percentile(refused, [50, 99]))
    row(timeout, *counts, f"{max(answered):.0f}", refusals, ", ".join(memory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=30)
    seconds = parser.parse_args().seconds
    opweave = contest.build("-p", "opweave-cli")
    with tempfile.TemporaryDirectory() as folder:
        text = cases(Path(folder), contest.build_library("-p", "opweave-text"))[1]
    command = [opweave, "serve", *text.ours, "--listen=127.0.0.1:0", f"--max-batch={MAX_BATCH}"]
    counts = "Capacity, a second", "Answered", "Refused", "Admitted but late"
    times = "Slowest answer, ms", "Refusals: median and 99th percentile, ms"
    heading("`--timeout`", *counts, *times, "MiB after each third")
    for timeout in "0.25", "30":
        with subprocess.Popen([*command, "--timeout", timeout], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout
                port = int(re.findall(rb":(\d+)", server.stdout.readline())[0])
                asyncio.run(
                    measure(server.pid, Clients(port, text.bodies(False)), timeout, seconds)
                )
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
