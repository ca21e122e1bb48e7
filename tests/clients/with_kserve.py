"""Calls the search example with kserve's REST client. `test_clients.py` runs this."""

import asyncio
import sys
from pathlib import Path

import kserve
import numpy as np


async def search(url: str, example: Path) -> None:
    client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) and await client.is_server_ready(url)
    assert await client.is_model_ready(url, "search")
    for is_binary in False, True:
        inputs = []
        for name in "query", "lines":
            lines = np.array((example / f"{name}.txt").read_text().splitlines(), object)
            inputs.append(kserve.InferInput(name, list(lines.shape), "BYTES"))
            inputs[-1].set_data_from_numpy(lines, binary_data=is_binary)
        result = await client.infer(url, kserve.InferRequest("search", inputs), model_name="search")
        assert result.get_output_by_name("best").data[0] == "How do I reset a forgotten password?"
        scores = result.get_output_by_name("score").as_numpy()
        np.testing.assert_allclose(scores, [[0.5760, 0.4277, 0.2118]], atol=1e-4)


asyncio.run(search(f"http://{sys.argv[1]}", Path(sys.argv[2])))
