"""Embeds a file of mixed lengths, as it is and sorted, with opweave and with ONNX Runtime."""

import argparse
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import contest
import numpy as np
import onnxruntime
from contest import ROOT, heading, ratio, row
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

TEXT = ROOT / "plugins/examples/text"
BATCH = 32


def texts(count: int) -> dict[str, list[str]]:
    words, draw = (TEXT / "sentences.txt").read_text().split(), random.Random(0)
    lengths: dict[str, Callable[[], int]] = {
        "A few long": lambda: 300 if draw.random() < 0.01 else draw.randint(4, 24),
        "Log-normal": lambda: 1 + int(draw.lognormvariate(2.7, 0.9)),
    }
    return {
        name: [" ".join(draw.choices(words, k=length())) for _ in range(count)]
        for name, length in lengths.items()
    }


def with_opweave(command: list[str], file: Path) -> Any:
    output = file.with_suffix(".npz")
    subprocess.run([*command, "--data", file, "--output", output], check=True, capture_output=True)
    return np.load(output)["embedding"]


def with_peer(session: Any, tokenizer: Any, file: Path) -> Any:
    lines, all = file.read_text().splitlines(), []
    for start in range(0, len(lines), BATCH):
        batch = tokenizer.encode_batch(
            lines[start : start + BATCH], padding=Padding(), truncation=Truncation(256)
        )
        ids, mask = (
            np.array([it.ids for it in batch]),
            np.array([it.attention_mask for it in batch]),
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None, :].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
        all.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.concatenate(all)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=1500)
    arguments = parser.parse_args()
    command = [contest.build("-p", "opweave-cli"), "run", f"{TEXT}/pipeline.toml"]
    command += ["--plugin", contest.build_library("-p", "opweave-text")]
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    session = onnxruntime.InferenceSession(contest.minilm())
    ours, peer = partial(with_opweave, command), partial(with_peer, session, tokenizer.compile())
    print("The ratios are opweave's time on the file as it is, over each other time.")
    heading("Lengths", "opweave, s", "opweave, sorted", "ONNX Runtime", "ONNX Runtime, sorted")
    for name, lines in texts(arguments.texts).items():
        order = np.argsort([len(line) for line in lines], kind="stable")
        with tempfile.TemporaryDirectory() as folder:
            mixed, by_length = Path(folder, "mixed.txt"), Path(folder, "sorted.txt")
            mixed.write_text("\n".join(lines))
            by_length.write_text("\n".join(lines[at] for at in order))
            contenders = [(run, file) for run in (ours, peer) for file in (mixed, by_length)]
            seconds: list[list[float]] = [[] for _ in contenders]
            for _ in range(arguments.rounds):
                results = []
                for times, (run, file) in zip(seconds, contenders, strict=True):
                    time.sleep(contest.PAUSE_SECONDS)
                    start, found = time.perf_counter(), run(file)
                    times.append(time.perf_counter() - start)
                    results.append(found[order] if file == mixed else found)
                np.testing.assert_allclose(results[1:], [results[0]] * 3, atol=1e-5)
        row(name, f"{median(seconds[0]):.2f}", *(ratio(seconds[0], it) for it in seconds[1:]))


if __name__ == "__main__":
    main()
