"""The libraries in PyPI's onnx-extended and onnxruntime-extensions, as they were built."""

import io
import json
import subprocess
import sys
import wave

import numpy as np
import onnx
import pytest
import sentencepiece
from libraries import ROOT, agree, command, in_onnxruntime, installed, save, texts
from PIL import Image

EXTENSIONS = installed("onnxruntime-extensions", "onnxruntime_extensions/_extensions_pydll*.so")
CORPUS = (ROOT / "plugins/examples/search/lines.txt").read_text().splitlines()
LINES = texts(*CORPUS[:3], "Où est ma commande? 語 🧵", "")
RANDOM = np.random.default_rng(0)
A, B, C = RANDOM.normal(size=(3, 4, 5)).astype(np.float32)
TREE = dict(
    n_targets=1,
    nodes_treeids=[0, 0, 0],
    nodes_nodeids=[0, 1, 2],
    nodes_featureids=[1, 0, 0],
    nodes_modes="BRANCH_LEQ,LEAF,LEAF",
    nodes_values=[0.0, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0],
    nodes_falsenodeids=[2, 0, 0],
    target_treeids=[0, 0],
    target_nodeids=[1, 2],
    target_ids=[0, 0],
    target_weights=[-1.0, 2.0],
)
ATTRIBUTES = dict(
    att_float=4.5,
    att_int64=5,
    att_string="string",
    att_tensor=onnx.numpy_helper.from_array(np.array([5.1])),
)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "library, operator, inputs, outputs, attrs",
    [
        ("tutorial", "MyCustomOp", [A, B], ["f4"], {}),
        ("tutorial", "MyCustomOpWithAttributes", [A.astype(float)] * 2, ["f8"], ATTRIBUTES),
        (
            "tutorial",
            "CustomGemmFloat",
            [A, B],
            ["f4"],
            {"transA": 1, "computeType": "CUBLAS_COMPUTE_32F"},
        ),
        ("optim", "TreeEnsembleRegressor", [A], ["f4"], TREE),
        ("optim", "DenseToSparse", [A * (A > 0)], ["f4"], {}),
    ],
)
def test_onnx_extended_from_the_command(library, operator, inputs, outputs, attrs):
    path = installed("onnx-extended", f"onnx_extended/ortops/{library}/cpu/libortops_*.so")
    model = save(f"onnx_extended.ortops.{library}.cpu.{operator}", inputs, outputs, **attrs)
    for at, x in enumerate(inputs):
        np.save(f"x{at}.npy", x)
    given = [f"--input=x{at}=x{at}.npy" for at in range(len(inputs))]
    done = command("run", model, "--plugin", path, *given, "--output=y.npz")
    assert done.returncode == 0, done.stderr
    found, [expected] = np.load("y.npz")["y0"], in_onnxruntime(path, model, inputs)
    if operator == "DenseToSparse":  # It leaves some padding unwritten.
        back = save("onnx_extended.ortops.optim.cpu.SparseToDense", [found], outputs)
        [found], [expected] = in_onnxruntime(path, back, [found]), inputs
    np.testing.assert_array_equal(found, expected, strict=True)


def extension(operator, inputs, outputs, **attrs):
    return agree(EXTENSIONS, f"ai.onnx.contrib.{operator}", inputs, outputs, **attrs)


def test_berts_tokenizer():
    words = sorted({word.lower() for line in CORPUS for word in line.split()})
    vocabulary = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", "?", *words])
    for lines in LINES[:1], LINES[2:4]:
        ids, *_ = extension("BertTokenizer", [lines], ["i8"] * 3, vocab_file=vocabulary)
        assert len(set(ids)) > 5


def test_gpt2s_tokenizer():
    # GPT-2 spells each byte as a printable character.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *(chr(256 + at) for at in range(256 - len(printable)))]
    merges = ["o r", "Ġ or", "d e", "de r", "Ġor der"]
    tokens = [*alphabet, *(merge.replace(" ", "") for merge in merges), "<|endoftext|>"]
    attrs = {
        "vocab": json.dumps({token: at for at, token in enumerate(tokens)}),
        "merges": "\n".join(["#version: 0.2", *merges]),
    }
    ids, mask = extension("GPT2Tokenizer", [texts("my order", *LINES)], ["i8"] * 2, **attrs)
    assert [tokens[at] for at in ids[0, mask[0] == 1]] == ["m", "y", "Ġorder"]


def test_sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=80, minloglevel=2
    )
    options = [np.array([0]), np.zeros(1, "f4"), *np.array([[True], [True], [False]])]
    ids, _ = extension(
        "SentencepieceTokenizer", [LINES, *options], ["i4", "i8"], model=model.getvalue()
    )
    first = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(LINES[0])
    assert ids[1 : len(first) + 1].tolist() == first


@pytest.mark.parametrize(
    "operator, inputs, outputs",
    [
        ("StringUpper", [LINES[:3]], [object]),
        ("StringLower", [LINES], [object]),
        ("StringLength", [LINES], ["i8"]),
        ("StringConcat", [LINES, LINES[::-1]], [object]),
        ("StringEqual", [LINES, LINES[::-1]], [bool]),
        ("StringJoin", [LINES, texts("; "), np.array([0])], [object]),
        ("StringSplit", [LINES, texts(" "), np.array([True])], ["i8", object, "i8"]),
        ("StringECMARegexReplace", [LINES, texts("[aeiou]+"), texts("<$&>")], [object]),
        ("StringToHashBucketFast", [LINES, np.array([1000])], ["i8"]),
    ],
)
def test_string_operators(operator, inputs, outputs):
    extension(operator, inputs, outputs)


def picture(kind):
    pixels, file = RANDOM.integers(256, size=(20, 30, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_the_image_decoder(kind):
    [pixels] = agree(EXTENSIONS, "com.microsoft.extensions.DecodeImage", [picture(kind)], ["u1"])
    assert pixels.shape == (20, 30, 3)


def test_the_audio_decoder():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(RANDOM.integers(-9999, 9999, 800, np.int16).tobytes())
    [samples] = extension("AudioDecoder", [np.frombuffer(file.getvalue(), np.uint8)[None]], ["f4"])
    assert samples.size == 800


def test_isolated_a_bad_image_fails_one_run_where_it_ends_onnx_runtimes_process():
    good = picture("jpeg")
    np.save("good.npy", good)
    model = save("com.microsoft.extensions.DecodeImage", [good], ["u1"])
    start = f"""if True:
        import sys; sys.path.append({str(ROOT / "tests/ort")!r})
        from libraries import *
        library, model, good = {str(EXTENSIONS)!r}, {model!r}, np.load("good.npy")
        bad = np.concatenate([good[:4], np.zeros(99, "u1")])
        try:
    """
    theirs = "        in_onnxruntime(library, model, [bad])\n        finally: print('alive')"
    ours = """        ours = opweave.Predictor(model, [opweave.Plugin(library, isolated=True)])
            ours.run(feed([bad]))
        except opweave.Error as error:
            print(error.kind, ours.run(feed([good]))["y0"].shape)
    """
    runs = [
        subprocess.run([sys.executable, "-c", start + it], capture_output=True, text=True)
        for it in (theirs, ours)
    ]
    assert [(it.returncode, it.stdout) for it in runs] == [(1, ""), (0, "crashed (20, 30, 3)\n")], (
        runs
    )


def test_the_command_runs_the_extensions_in_a_python_worker(monkeypatch):
    monkeypatch.setenv("CUSTOM_OP_PYTHON", sys.executable)
    with open("x.txt", "w") as file:
        file.write("abc\n")
    line = ["run", save("ai.onnx.contrib.StringUpper", [LINES], [object]), "--input=x0=x.txt"]
    refused = command(*line, "--plugin", EXTENSIONS)
    assert refused.returncode == 2 and "it needs Python" in refused.stderr
    assert "ABC" in command(*line, "--plugin", EXTENSIONS, "--isolate").stdout
