"""Checks the programs `generate` and `transcribe` against a greedy loop on ONNX Runtime.

usage: generation.py text MODEL COMMAND...
       generation.py speech MODEL COMMAND...

The model is a folder or hf://OWNER/REPO, and the command is that of the program. `speech` needs
espeak-ng, and a Whisper model. For example:

    generation.py speech hf://Xenova/whisper-tiny.en cargo run --release -p opweave-speech --
"""

import json
import re
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

Array = NDArray[Any]
PROMPTS = ["The three primary colours are", "In Zürich, 今日は means"]
MAX_TOKENS = 24
RATE = 16_000
SPEECH = "It is very nice today, and we are going to the park with the children."
LAST_WORDS = "This is the end of the story."


def file(model: str, name: str) -> str:
    if model.startswith("hf://"):
        return hf_hub_download(model.removeprefix("hf://"), name)
    path = Path(model, name)
    return str(path if path.exists() else Path(model, path.name))


def config(model: str, name: str) -> Any:
    return json.loads(Path(file(model, name)).read_bytes())


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def greedy(
    decoder: onnxruntime.InferenceSession,
    prompt: list[int],
    stop: list[int],
    max_tokens: int,
    banned: Callable[[int], list[int]] = lambda step: [],
    **given: Array,
) -> list[int]:
    """Reads every token in every step, with an empty cache, so it shares no mistake in caching."""
    ports = {port.name: port.shape for port in decoder.get_inputs()}
    for name, shape in ports.items():
        if name.startswith("past_key_values"):
            given[name] = np.zeros((1, shape[1], 0, shape[3]), np.float32)
    picked: list[int] = []
    while len(picked) < max_tokens and not set(picked) & set(stop):
        ids = np.array([prompt + picked])
        positions = np.arange(ids.size)
        given |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        given |= {"position_ids": positions[None], "cache_position": positions}
        given |= {"use_cache_branch": np.array([False])}
        logits = decoder.run(["logits"], {name: given[name] for name in ports})[0][0, -1]
        logits[banned(len(picked))] = -np.inf
        picked.append(int(logits.argmax()))
    return picked


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise SystemExit(f"{what}: found {found!r}, not {expected!r}")
    print(f"{what}: {found!r}")


def text(model: str, command: list[str]) -> None:
    tokenizer = Tokenizer.from_file(file(model, "tokenizer.json")).compile()
    decoder = onnxruntime.InferenceSession(file(model, "onnx/model.onnx"))
    stop = np.ravel(config(model, "generation_config.json")["eos_token_id"]).tolist()
    flags = ["--decoder=model.onnx", "--raw", "--ids", f"--max-tokens={MAX_TOKENS}"]
    for prompt in PROMPTS:
        tokens = greedy(decoder, list(tokenizer.encode(prompt).ids), stop, MAX_TOKENS)
        words, _, ids = output(*command, *flags, prompt).removesuffix("\n").rpartition("\n")
        expect("tokens", json.loads(ids), tokens)
        expect("text", words, tokenizer.decode(tokens).rstrip("\ufffd"))


def log_mel(samples: Array, bands: int) -> Array:
    padded = np.pad(np.pad(samples, (0, 30 * RATE - len(samples))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz, triangles = np.fft.rfftfreq(400, 1 / RATE), [edges[at : at + 3] for at in range(bands)]
    filters = np.array([np.interp(hertz, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8)[None] + 4) / 4, np.float32)


def transcript(model: str, samples: Array) -> str:
    rules, sizes = config(model, "generation_config.json"), config(model, "config.json")
    encoder = onnxruntime.InferenceSession(file(model, "onnx/encoder_model.onnx"))
    decoder = onnxruntime.InferenceSession(file(model, "onnx/decoder_model_merged.onnx"))
    hidden = encoder.run(None, {"input_features": log_mel(samples, sizes["num_mel_bins"])})[0]
    prompt = [rules["decoder_start_token_id"], rules["no_timestamps_token_id"]]
    if "lang_to_id" in rules:
        prompt[1:1] = [rules["lang_to_id"]["<|en|>"], rules["task_to_id"]["transcribe"]]

    def banned(step: int) -> list[int]:
        return [*rules["suppress_tokens"], *([] if step else rules["begin_suppress_tokens"])]

    stop = [rules["eos_token_id"]]
    tokens = greedy(decoder, prompt, stop, 100, banned, encoder_hidden_states=hidden)
    return Tokenizer.from_file(file(model, "tokenizer.json")).compile().decode(tokens).strip()


def speak(words: str, path: Path) -> Array:
    """Writes a file at espeak-ng's own rate, and returns its samples at 16 kHz."""
    output("espeak-ng", "-v", "en-us", "-s", "140", "-w", str(path), words)
    with wave.open(str(path)) as wav:
        samples = np.frombuffer(wav.readframes(wav.getnframes()), "<i2") / 32768
        length = len(samples) * RATE // wav.getframerate()
    return np.asarray(np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples))


def plain(words: str) -> str:
    return " ".join(re.findall(r"\w+", words.lower()))


def speech(model: str, command: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "speech.wav")
        expected = transcript(model, speak(SPEECH, path))
        found = output(*command, str(path)).strip()
        expect("as on ONNX Runtime", found, expected)
        # A small model mishears some of this voice, on either engine.
        expect("as spoken", SequenceMatcher(a=plain(found), b=plain(SPEECH)).ratio() > 0.8, True)

        days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
        story = [f"On {day} we went to the market, and then we had dinner at home." for day in days]
        assert len(speak(" ".join([*story, SPEECH, LAST_WORDS]), path)) > 30 * RATE
        found = plain(output(*command, str(path)))
        expect("the days of a long story", [day for day in days if day.lower() in found], days)
        expect("its end", found[-len(plain(LAST_WORDS)) :], plain(LAST_WORDS))


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)
    kind, model, *command = sys.argv[1:]
    {"text": text, "speech": speech}[kind](model, [*command, f"--model={model}"])
