"""The command's Parquet against pyarrow, polars and DuckDB."""

import json
import os
import random
import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import onnx
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import TensorProto, helper

ROOT = Path(__file__).resolve().parents[2]
COMMAND = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/opweave"
ECHO = {"text": ("string", []), "vector": ("f32", [2]), "count": ("i64", [])}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def graph(inputs):
    """A pipeline that returns each input `x` as `x_out`."""
    lines = [
        f"inputs.{name} = {{ type = '{dtype}', shape = {['batch', *shape]} }}\n"
        f"outputs.{name}_out = '{name}'"
        for name, (dtype, shape) in inputs.items()
    ]
    Path("g.toml").write_text("\n".join(["version = 1", *lines]))


def run(line, status=0, graph="g.toml"):
    cap = ["sh", "-c", 'ulimit -v 1000000 && exec "$0" "$@"']
    command = [*cap, COMMAND, "run", graph, *line.split()]
    settings = {"OPWEAVE_CPU_THREADS": "2", "MALLOC_ARENA_MAX": "2"}
    done = subprocess.run(command, capture_output=True, env=settings, timeout=60)
    errors = done.stderr.decode(errors="replace")
    assert done.returncode in ([status] if status is not None else [0, 1, 2]), errors
    assert "panicked" not in errors, errors
    return errors if done.returncode else [json.loads(it) for it in done.stdout.splitlines()]


def catalogue(rows):
    """With a null text, a null list, a null in a list and a short list, in its rows 2 to 5."""
    texts = [f"größe {it % 7}" if it != 1 else None for it in range(rows)]
    vectors = [[it, -0.5] for it in range(rows)]
    vectors[2:5] = None, [1.0, None], [1.0]
    return pa.table(
        {
            "id": pa.array([2**62 + it if it != 5 else None for it in range(rows)]),
            "text": pa.array(texts, pa.large_string()),
            "kind": pa.array([f"k{it % 3}" for it in range(rows)]).dictionary_encode(),
            "vector": pa.array(vectors, pa.list_(pa.float64())),
            "meta": pa.array([{"count": it} for it in range(rows)], pa.struct({"count": "uint16"})),
        }
    )


def by_duckdb(version):
    def write(table, file, codec):
        with duckdb.connect() as connection:
            connection.register("given", table)
            options = f"compression {codec}, row_group_size 2048, parquet_version {version}"
            connection.sql(f"copy (from given) to '{file}' ({options})")

    return write


def by_pyarrow(**options):
    sizes = {"row_group_size": 1700, "data_page_size": 2000}
    return lambda table, file, codec: pq.write_table(
        table, file, compression=codec, **sizes | options
    )


WRITERS = {
    "pyarrow": by_pyarrow(),
    "pyarrow-2": by_pyarrow(
        data_page_version="2.0", use_dictionary=False, write_page_checksum=True
    ),
    "polars": lambda table, file, codec: polars.DataFrame(table).write_parquet(
        file, compression=codec, row_group_size=1700
    ),
    "duckdb": by_duckdb("V1"),
    "duckdb-2": by_duckdb("V2"),
}
READ_ALL = "--data a.parquet --keep id,kind --column count=meta.count --rejects bad.jsonl"


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize("writer", WRITERS)
def test_their_files_are_read(writer, codec):
    table = catalogue(5000)
    WRITERS[writer](table, "a.parquet", codec)
    graph(ECHO)
    expected = [
        {"id": it["id"], "kind": it["kind"], "text_out": it["text"], "vector_out": it["vector"]}
        | {"count_out": it["meta"]["count"]}
        for it in table.to_pylist()
    ]
    assert run(f"{READ_ALL} --output -") == [expected[0], *expected[5:]]
    bad = [json.loads(it) for it in Path("bad.jsonl").read_text().splitlines()]
    assert [(it["row"], it["kept"]["id"]) for it in bad] == [
        (n + 1, 2**62 + n) for n in (1, 2, 3, 4)
    ]
    causes = ["`text`: the value is missing", "missing", "in the list is missing", "has 1 values"]
    assert all(cause in it["error"] for cause, it in zip(causes, bad, strict=True))


def test_they_read_ours():
    pq.write_table(catalogue(100), "a.parquet")
    graph(ECHO)
    expected = run(f"{READ_ALL} --output -")
    for output, pattern in ("out.parquet", "out.parquet"), ("out/", "out/*.parquet"):
        run(f"{READ_ALL} --output {output}")
        assert pq.read_table(output).to_pylist() == expected
        assert polars.read_parquet(output).to_dicts() == expected
        assert duckdb.sql(f"from '{pattern}'").to_arrow_table().to_pylist() == expected
        vector = pq.read_table(output).schema.field("vector_out").type
        assert (vector.list_size, vector.value_type) == (2, pa.float32())
        assert polars.read_parquet(output).schema["vector_out"] == polars.Array(polars.Float32, 2)


KEPT = {
    "u64": (pa.uint64(), 2**64 - 1, 2**64 - 1),
    "i8": (pa.int8(), -128, -128),
    "flag": (pa.bool_(), True, True),
    "half": (pa.float16(), np.float16(1.5), 1.5),
    "hash": (pa.binary(), b"\0\xff", "00ff"),
    "day": (pa.date32(), date(1969, 12, 31), "1969-12-31"),
    "clock": (pa.time32("ms"), time(1, 2, 3, 4000), "01:02:03.004"),
    "local": (pa.timestamp("ns"), datetime(2024, 2, 29, 1), "2024-02-29T01:00:00"),
    "utc": (
        pa.timestamp("us", "UTC"),
        datetime(1960, 1, 1, 0, 0, 0, 5, UTC),
        "1960-01-01T00:00:00.000005Z",
    ),
    "price": (pa.decimal128(9, 2), Decimal("-0.05"), "-0.05"),
    "key": (pa.uuid(), uuid.UUID(int=1).bytes, str(uuid.UUID(int=1))),
    "tags": (pa.list_(pa.string()), ["a", ""], ["a", ""]),
}


def test_kept_columns_keep_their_types_and_nulls():
    columns = {name: pa.array([value, None], dtype) for name, (dtype, value, _) in KEPT.items()}
    table = pa.table(columns | {"x": pa.array([Decimal("1.5")] * 2)})
    pq.write_table(table, "a.parquet", store_decimal_as_integer=True)
    graph({"x": ("f32", [])})
    job = f"--data a.parquet --keep {','.join(KEPT)} --output"
    assert run(f"{job} -") == [
        {name: it[2] for name, it in KEPT.items()} | {"x_out": 1.5},
        dict.fromkeys(KEPT) | {"x_out": 1.5},
    ]
    run(f"{job} out.parquet")
    ours = pq.read_table("out.parquet")
    assert ours.select(range(len(KEPT))).cast(table.drop_columns("x").schema) == table.drop_columns(
        "x"
    )
    plain = [name for name in KEPT if name not in ("key", "tags")]
    assert ours.select(plain).schema == table.select(plain).schema
    assert (
        polars.read_parquet("out.parquet")
        .select(plain)
        .equals(polars.read_parquet("a.parquet").select(plain))
    )
    described = [duckdb.sql(f"from '{it}.parquet'").types[: len(KEPT)] for it in ("a", "out")]
    assert described[0] == described[1]
    assert "`u64` has a null; write .parquet" in run(f"{job} out.npz", 1)


def test_every_type_and_shape_is_written_and_read_again():
    types = [
        "bool",
        "i8",
        "u8",
        "i16",
        "u16",
        "i32",
        "u32",
        "i64",
        "u64",
        "f16",
        "bf16",
        "f32",
        "f64",
    ]
    inputs = {it: (it, [2, 1]) for it in types} | {"ragged": ("string", ["n", "m"])}
    lists = [[["a", "b"]], [], [[], []], [["c"], ["d"]]]
    rows = [dict.fromkeys(types, [[1], [0]]) | {"ragged": it} for it in lists if it]
    Path("a.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in rows))
    graph(inputs)
    run("--data a.jsonl --output out.parquet")
    expected = [{f"{name}_out": value for name, value in it.items()} for it in rows]
    assert pq.read_table("out.parquet").to_pylist() == expected
    assert polars.read_parquet("out.parquet").to_dicts() == expected
    columns = " ".join(f"--column {it}={it}_out" for it in inputs)
    assert run(f"--data out.parquet {columns} --output -") == expected


def test_a_map_is_read_from_columns_and_written_as_a_map():
    pq.write_table(pa.table({"id": [1, 2], "age": [31.0, 45.0], "oslo": [1, None]}), "a.parquet")
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    x = helper.make_value_info("y", helper.make_map_type_proto(TensorProto.STRING, values))
    onnx.save(helper.make_model(helper.make_graph([], "echo", [x], [x])), "g.onnx")
    run("--data a.parquet --keep id --output out.parquet", graph="g.onnx")
    expected = [{"age": 31, "oslo": 1}, {"age": 45}]
    assert [dict(it) for it in pq.read_table("out.parquet")["y"].to_pylist()] == expected
    assert [it for (it,) in duckdb.sql("select y from 'out.parquet'").fetchall()] == expected


def test_no_rows_give_a_file_with_the_columns():
    pq.write_table(catalogue(9).slice(0, 0), "a.parquet")
    graph(ECHO)
    run(f"{READ_ALL} --output out.parquet")
    assert pq.read_table("out.parquet").column_names == [
        "id",
        "kind",
        *(f"{it}_out" for it in ECHO),
    ]
    assert pq.read_table("out.parquet").schema.field("id").type == pa.int64()


def test_huge_claims_are_refused_under_a_memory_cap():
    graph({"x": ("f32", [])})
    pq.write_table(
        pa.table({"x": np.arange(3e5, dtype="f4") // 9}), "a.parquet", compression="zstd"
    )
    good = Path("a.parquet").read_bytes()
    # A page's header starts with its kind, its two sizes, and then its count of values.
    size, count = (
        re.compile(rb"(?s)\A(PAR1\x15\x04" + it + rb"\x15)[\x80-\xff]*.")
        for it in (b"", rb"(?:\x15[\x80-\xff]*.){2}\x4c")
    )
    for damaged, words in [
        (size.sub(rb"\1" + b"\xfe\xff\xff\xff\x0f", good), "claims 2147483647 bytes"),
        (count.sub(rb"\1" + b"\xfe\xff\x7f", good), "claims more than it holds"),
        (good[:-8] + b"\xff\xff\xff\x7fPAR1", "damaged"),
        (good[: len(good) // 2], "damaged"),
        (b"x\n1\n", "damaged, or is not Parquet"),
    ]:
        Path("b.parquet").write_bytes(damaged)
        assert words in run("--data b.parquet --rejects bad.jsonl", 2)

    graph({"x": ("f32", ["n"])})
    ends = np.array([*range(1000), 1000 + (1 << 25)], "i4")
    lists = pa.ListArray.from_arrays(ends, pa.array(np.zeros(ends[-1], bool)))
    pq.write_table(pa.table({"x": lists}), "b.parquet", compression="zstd")
    assert Path("b.parquet").stat().st_size < 10_000
    assert "the limit is 16777216" in run("--data b.parquet", 2)


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb-2"])
def test_random_damage_never_crashes_it(writer):
    WRITERS[writer](catalogue(40), "a.parquet", "snappy" if writer == "pyarrow" else "uncompressed")
    good = Path("a.parquet").read_bytes()
    graph(ECHO)

    def attempt(seed):
        draw, damaged = random.Random(seed), bytearray(good)
        patch = draw.choice([draw.randbytes(1), draw.randbytes(1), b"\xfe\xff\xff\xff\x07", b"\0"])
        at = draw.randrange(len(good) - len(patch))
        damaged[at : at + len(patch)] = patch
        Path(f"{seed}.parquet").write_bytes(damaged)
        line = READ_ALL.replace("a.parquet", f"{seed}.parquet").replace("bad", str(seed))
        return isinstance(run(f"{line} --output {seed}-out.parquet", None), str)

    with ThreadPoolExecutor(2) as pool:
        # The seed 860 makes the `parquet` crate panic.
        seeds = range(800, 800 + int(os.environ.get("FUZZ_ROUNDS", 100)))
        assert any(list(pool.map(attempt, seeds)))


def test_parts_have_one_type_though_a_list_first_varies_late_and_a_file_has_only_nulls():
    graph({"x": ("i64", ["n"])})
    Path("g.toml").write_text(Path("g.toml").read_text().replace(", shape = ['batch', 'n']", ""))
    pq.write_table(pa.table({"id": [None] * 3, "x": [[1, 2], [3, 4], None]}), "a.parquet")
    pq.write_table(pa.table({"id": [7], "x": [[5]]}), "b.parquet")
    job = "--data a.parquet b.parquet --keep id --output out/"
    assert "the rows so far are saved" in run(job, 2)
    assert pq.read_table("out").schema.field("x_out").type.list_size == 2
    run(f"{job} --rejects bad.jsonl")
    expected = {"id": [None, None, 7], "x_out": [[1, 2], [3, 4], [5]]}
    assert pq.read_table("out").to_pydict() == expected
    assert polars.read_parquet("out").to_dict(as_series=False) == expected
