"""Turns a column of text into embeddings with Ray Data. From the checkout:

cargo build --release -p opweave-text
python engine/python/examples/embed_on_ray.py target/release/libopweave_text.so \\
    plugins/examples/text/sentences.txt embeddings

It joins the cluster of `RAY_ADDRESS`, or else starts one that only this machine can reach.
"""

import argparse
import json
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

import numpy as np
import opweave
import ray
from ray.data.expressions import col

PIPELINE = Path(__file__).resolve().parents[3] / "plugins/examples/text/pipeline.toml"
WIDTH = 384


class Embed:
    """An actor. Its predictor arrives as a pickle, and is planned at the first batch."""

    def __init__(self, predictor: opweave.Predictor) -> None:
        self.predictor = predictor

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        errors, embeddings = zip(*self.rows(list(batch["text"])), strict=True)
        return batch | {"error": np.array(errors, object), "embedding": np.stack(embeddings)}

    def rows(self, texts: list[Any]) -> list[tuple[str, Any]]:
        """Each text's error or embedding. A batch that fails for its input is split."""
        try:
            return [("", row) for row in self.predictor.run({"text": texts})["embedding"]]
        except opweave.Error as error:
            if error.kind != "invalid_input":
                raise
            if len(texts) == 1:
                return [(str(error), np.zeros(WIDTH, np.float32))]
        return self.rows(texts[: len(texts) // 2]) + self.rows(texts[len(texts) // 2 :])


def embed(lines: ray.data.Dataset, plugin: Path, actor: type[Embed] = Embed) -> ray.data.Dataset:
    """Adds the columns `embedding` and `error`, on two actors that take a core each."""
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


def read(path: Path) -> ray.data.Dataset:
    """Parquet or JSON Lines with a column `text`, or else lines of text."""
    first = min(path.iterdir(), default=path) if path.is_dir() else path
    readers: dict[str, Any] = {".parquet": ray.data.read_parquet, ".jsonl": ray.data.read_json}
    dataset: ray.data.Dataset = readers.get(first.suffix, ray.data.read_text)(str(path.resolve()))
    return dataset


def set_aside(bad: ray.data.Dataset, keep: list[str], rejects: Path | None) -> None:
    """Writes the bad rows as `opweave run --rejects` does. Without a file, the first is fatal."""
    rows = bad.select_columns([*keep, "error"]).iter_rows()
    lines = (
        json.dumps({"kept": {name: row[name] for name in keep}, "error": row["error"]}, default=str)
        for row in rows
    )
    if rejects:
        with rejects.open("w") as file:
            file.writelines(f"{line}\n" for line in lines)
    elif first := next(lines, None):
        raise SystemExit(f"{first}; to set bad rows aside and go on, add --rejects FILE.jsonl")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Turns a column of text into embeddings.")
    parser.add_argument("plugin", type=Path, help="libopweave_text.so")
    parser.add_argument("data", type=Path, help="a .txt, .jsonl or .parquet file, or a folder")
    parser.add_argument("output", type=Path, help="a folder for Parquet files")
    parser.add_argument("--keep", action="append", help="a column to copy [default: text]")
    parser.add_argument("--rejects", type=Path, help="a .jsonl file for bad rows")
    given = parser.parse_args(arguments)
    keep = given.keep or ["text"]
    with cluster():
        data = read(given.data).select_columns(list({*keep, "text"}))
        done = embed(data, given.plugin).materialize()
        bad, good = done.filter(expr=col("error") != ""), done.filter(expr=col("error") == "")
        set_aside(bad, keep, given.rejects)
        good.select_columns([*keep, "embedding"]).write_parquet(str(given.output.resolve()))


if __name__ == "__main__":
    main()
