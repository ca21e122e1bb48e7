"""Checks the pairs of `text.Tokenize` against Python's tokenizers.

usage: pairs.py PLUGIN COMMAND...

The plugin is the text example's library or its folder, and the command is that of `opweave`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

# One with segments and three special tokens in a pair, and one with four and no segments.
REPOSITORIES = ["cross-encoder/ms-marco-MiniLM-L6-v2", "FacebookAI/roberta-base"]
MAX_LENGTH = 24
LONG = "After three days of rain the river rose over the footbridge. " * 3
TEXTS = ["Where is Zürich?", "", LONG, "今日は", LONG + "And then it fell."]
PIPELINE = """
version = 1
outputs = { ids = "t.ids", attention_mask = "t.mask", type_ids = "t.type_ids" }
inputs = { text = { type = "string" }, pair = { type = "string" } }
nodes.t.op = "text.Tokenize"
nodes.t.inputs = ["text", "pair"]
"""


def check(plugin: str, command: list[str], folder: Path, repository: str) -> None:
    file = hf_hub_download(repository, "tokenizer.json")
    attrs = f'nodes.t.attrs = {{ tokenizer = {{ file = "{file}" }}, max_length = {MAX_LENGTH} }}'
    (folder / "pairs.toml").write_text(PIPELINE + attrs)
    tokenizer = Tokenizer.from_file(file).compile()
    every_pair = [a for a in TEXTS for _ in TEXTS], TEXTS * len(TEXTS)
    for text, pair in [every_pair, (TEXTS[:1], TEXTS), (TEXTS, TEXTS[2:3])]:
        np.savez(folder / "in.npz", text=text, pair=pair)
        inputs = [f"--input={name}={folder}/in.npz" for name in ["text", "pair"]]
        run = ["run", f"{folder}/pairs.toml", f"--plugin={plugin}", f"--output={folder}/out.npz"]
        subprocess.run([*command, *run, *inputs], check=True, capture_output=True)
        pairs = [(str(a), str(b)) for a, b in np.broadcast(text, pair)]
        rows = tokenizer.encode_batch(pairs, padding=Padding(), truncation=Truncation(MAX_LENGTH))
        for name, found in np.load(folder / "out.npz").items():
            np.testing.assert_array_equal(found, [getattr(row, name) for row in rows], name)
    print(f"{repository}: the pairs are equal")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for repository in REPOSITORIES:
            check(sys.argv[1], sys.argv[2:], Path(scratch), repository)
