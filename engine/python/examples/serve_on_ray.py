"""Serves sentence embeddings with Ray Serve. From the checkout:

cargo build --release -p opweave-text
python engine/python/examples/serve_on_ray.py target/release/libopweave_text.so
curl localhost:8000 -d '["How do I reset my password?"]'

It joins the cluster of `RAY_ADDRESS`, or else starts one that only this machine can reach.
"""

import argparse
from pathlib import Path
from typing import Any

from embed_on_ray import PIPELINE, cluster  # before Ray, which reads what that sets

# isort: split
import opweave
from ray import serve


class Embedder:
    """A replica. Its concurrent requests share batches."""

    def __init__(self, plugin: Path) -> None:
        self.predictor = opweave.Predictor(PIPELINE, [plugin], math_threads=1, max_batch=32)

    async def __call__(self, request: Any) -> Any:
        outputs = await self.predictor.run_async({"text": await request.json()})
        return outputs["embedding"].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves sentence embeddings.")
    parser.add_argument("plugin", type=Path, help="libopweave_text.so")
    plugin = parser.parse_args().plugin.resolve()
    replicas: Any = serve.deployment(num_replicas=2, max_ongoing_requests=64)(Embedder)
    with cluster():
        serve.run(replicas.bind(plugin), blocking=True)


if __name__ == "__main__":
    main()
