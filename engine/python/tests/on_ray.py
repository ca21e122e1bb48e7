"""The Ray example on a local cluster. `test_ray.py` runs this, in the environment that it needs."""

import json
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import embed_on_ray
import numpy as np
import opweave
import pyarrow.parquet
import ray
from support import ROOT, TEXT, eventually, fails, pipeline, unary

SENTENCES = ROOT / "plugins/examples/text/sentences.txt"
BATCHES = 12


def check(rows: list[dict[str, Any]], lines: list[str]) -> None:
    """Each line comes once, with the embedding that one process gives it."""
    predictor = opweave.Predictor(embed_on_ray.PIPELINE, plugins=[TEXT])
    expected = dict(zip(lines, predictor.run({"text": lines})["embedding"], strict=True))
    assert sorted(row["text"] for row in rows) == sorted(lines)
    for row in rows:
        np.testing.assert_allclose(row["embedding"], expected[row["text"]], atol=1e-5)


def check_the_example() -> None:
    embed_on_ray.main([str(TEXT), str(SENTENCES), "embeddings"])
    check(pyarrow.parquet.read_table("embeddings").to_pylist(), SENTENCES.read_text().splitlines())


def check_ids_and_bad_rows() -> None:
    lines = SENTENCES.read_text().splitlines()
    texts = [*lines[:3], None, *lines[3:], None]
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    pyarrow.parquet.write_table(table, "data.parquet")
    options = "--keep=id", "--keep=text", "--rejects=bad.jsonl"
    embed_on_ray.main([str(TEXT), "data.parquet", "with-ids", *options])
    rows = pyarrow.parquet.read_table("with-ids").to_pylist()
    check(rows, lines)
    assert all(texts[row["id"]] == row["text"] for row in rows)
    bad = [json.loads(line) for line in Path("bad.jsonl").read_text().splitlines()]
    assert sorted(it["kept"]["id"] for it in bad) == [3, len(texts) - 1]
    assert all("input `text`" in it["error"] for it in bad)


def check_a_kill() -> None:
    journal, has_killed = Path("journal").resolve(), Path("has-killed").resolve()

    def entries(event: str) -> list[tuple[str, str]]:
        """The actor and the batch of each such event."""
        lines = (line.split() for line in journal.read_text().splitlines())
        return [(actor, batch) for logged, actor, batch in lines if logged == event]

    def note(event: str, batch: dict[str, Any]) -> None:
        with journal.open("a") as file:
            file.write(f"{event} {os.getpid()} {batch['id'][0]}\n")

    class Mortal(embed_on_ray.Embed):
        """Once both actors have embedded a batch, the first to go on dies with its result."""

        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            result = super().__call__(batch)
            if str(os.getpid()) in dict(entries("done")):
                eventually(lambda: len(dict(entries("done"))) > 1)
                try:
                    has_killed.touch(exist_ok=False)
                except FileExistsError:
                    pass
                else:
                    note("killed", batch)
                    os.kill(os.getpid(), signal.SIGKILL)
            note("done", batch)
            return result

    sentences = SENTENCES.read_text().splitlines()
    lines = [f"{number}: {sentences[number % len(sentences)]}" for number in range(4 * BATCHES)]
    items = [{"id": number, "text": line} for number, line in enumerate(lines)]
    journal.touch()
    dataset = ray.data.from_items(items, override_num_blocks=BATCHES)
    check(embed_on_ray.embed(dataset, TEXT, Mortal).take_all(), lines)

    [(victim, lost)] = entries("killed")
    before, after = journal.read_text().split("killed")
    assert len({line.split()[1] for line in before.splitlines()}) == 2, "two actors were at work"
    assert f" {lost}\n" not in before and f"done {victim} " not in after
    assert lost in [batch for actor, batch in entries("done") if actor != victim]


def check_an_error() -> None:
    predictor = opweave.Predictor(pipeline(unary("Neg")))
    with fails("invalid_input", "the graph has no input `z`"):
        ray.get(ray.remote(lambda: predictor.run({"z": 1})).remote())


if __name__ == "__main__":
    # Checked before anything starts. The example must have seen to these.
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    assert not ray._common.usage.usage_lib.usage_stats_enabled()
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = {"num_cpus": 3, "num_gpus": 0, "object_store_memory": 200 << 20}
        with embed_on_ray.cluster(_temp_dir=folder, **options):
            assert ray.get_runtime_context().gcs_address.startswith("127.0.0.1:")
            assert Path("~/ray_bootstrap_config.yaml").expanduser().exists()
            check_the_example()
            check_ids_and_bad_rows()
            check_a_kill()
            check_an_error()
