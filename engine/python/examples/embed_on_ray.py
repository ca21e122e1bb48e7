"""Turns lines of text into embeddings with Ray Data. From the checkout:

cargo build --release -p opweave-text
python engine/python/examples/embed_on_ray.py target/release/libopweave_text.so \\
    plugins/examples/text/sentences.txt embeddings

It joins the cluster of `RAY_ADDRESS`, or else starts one that only this machine can reach.
"""

import argparse
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

if "RAY_ADDRESS" not in os.environ:
    # Ray reads these as it is imported. Despite its name, the second keeps it to loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import opweave
import ray

PIPELINE = Path(__file__).resolve().parents[3] / "plugins/examples/text/pipeline.toml"


class Embed:
    """An actor. Its predictor arrives as a pickle, and is planned at the first batch."""

    def __init__(self, predictor: opweave.Predictor) -> None:
        self.predictor = predictor

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | self.predictor.run({"text": batch["text"]})


def embed(lines: ray.data.Dataset, plugin: Path, actor: type[Embed] = Embed) -> ray.data.Dataset:
    """Adds a column `embedding`, on two actors that take a core each."""
    predictor = opweave.Predictor(PIPELINE, plugins=[plugin], math_threads=1)
    return lines.map_batches(
        actor,
        fn_constructor_args=[predictor],
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
        batch_size=4,
    )


@contextmanager
def cluster(**options: Any) -> Iterator[None]:
    """Connects to Ray for a while. `options` are for a cluster that this starts."""
    if ray.is_initialized() or "RAY_ADDRESS" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as home:
        # Even with its statistics off, Ray asks the clouds' metadata servers unless its home folder
        # has this file. So its processes get a home of their own, but keep the user's packages
        # and models.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        own_home, os.environ["HOME"] = str(Path.home()), home
        try:
            # Counting TPUs asks a metadata server too.
            ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, **options)
            yield
        finally:
            ray.shutdown()
            os.environ["HOME"] = own_home


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Turns lines of text into embeddings.")
    parser.add_argument("plugin", type=Path, help="libopweave_text.so")
    parser.add_argument("lines", type=Path, help="a text file, or a folder of them")
    parser.add_argument("output", type=Path, help="a folder for Parquet files")
    given = parser.parse_args(arguments)
    with cluster():
        lines = ray.data.read_text(str(given.lines.resolve()))
        embed(lines, given.plugin).write_parquet(str(given.output.resolve()))


if __name__ == "__main__":
    main()
