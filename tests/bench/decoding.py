"""Generates text in opweave and in onnxruntime-genai, from the models that its builder writes."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import contest
import numpy as np
import onnxruntime_genai as genai
import opweave
from contest import heading, ratio, row

# It repeats, so that the next token is beyond doubt.
PROMPT = np.tile(np.random.default_rng(0).integers(1000, 20000, 16), 16)
STEPS = 32


def build(repository: str, precision: str, folder: Path) -> Path:
    if not (folder / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        options = ["-m", repository, "-p", precision, "-o", str(folder), "-c", f"{folder}/cache"]
        options += ["--extra_options", "hf_token=false"]
        subprocess.run([*builder, *options], check=True, stdout=sys.stderr)
    return folder


def pace(step: Callable[[], None]) -> float:
    """The median milliseconds of a step."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times) * 1e3


def ours(predictor: opweave.Predictor, decoder: dict[str, int], firsts: set[int]) -> float:
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    layers = range(decoder["num_hidden_layers"])
    caches = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
    inputs: contest.Arrays = {f"past_key_values.{cache}": empty for cache in caches}
    inputs |= {"input_ids": PROMPT[None], "attention_mask": np.ones((1, len(PROMPT)), np.int64)}

    def step() -> None:
        outputs = predictor.run(inputs)
        inputs.update({f"past_key_values.{it}": outputs[f"present.{it}"] for it in caches})
        inputs["input_ids"] = outputs["logits"][:, -1:].argmax(-1)
        inputs["attention_mask"] = np.ones((1, inputs["attention_mask"].size + 1), np.int64)

    step()
    firsts.add(inputs["input_ids"].item())
    return pace(step)


def peer(model: genai.Model, firsts: set[int]) -> float:
    parameters, length = genai.GeneratorParams(model), len(PROMPT) + STEPS + 2
    parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(PROMPT)
    generator.generate_next_token()
    firsts.add(int(generator.get_next_tokens()[0]))
    return pace(generator.generate_next_token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to keep the models")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    genai.disable_telemetry_events()

    kept = arguments.folder / arguments.model.replace("/", "--")
    folders = [build(arguments.model, kind, kept / kind) for kind in ("fp32", "int4")]
    heading("Weights", "Threads", "opweave, ms", "onnxruntime-genai, ms", "Ratio")
    for folder in folders:
        decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
        for threads in (1, 2):
            predictor = opweave.Predictor(folder / "model.onnx", math_threads=threads)
            config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
            config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
            firsts: set[int] = set()
            theirs = partial(peer, genai.Model(config), firsts)
            times = contest.alternate(
                [partial(ours, predictor, decoder, firsts), theirs], arguments.rounds
            )
            if len(firsts) > 1:
                raise SystemExit(f"the engines continue the prompt differently: {firsts}")
            row(folder.name, threads, *(f"{median(it):.3g}" for it in times), ratio(*times))


if __name__ == "__main__":
    main()
