"""Checks the image example against Pillow and ONNX Runtime, on photographs in many encodings.

usage: pictures.py PHOTOS_FOLDER PLUGIN COMMAND...

The folder is scikit-image's `skimage/data`. The plugin is the example's library or its folder, and
the command is that of `opweave`.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

EXAMPLE = Path(__file__).resolve().parents[2] / "plugins/examples/image"
RESIZE, CROP = 235, 224
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# For pixels, out of 255, and for probabilities, out of 100. JPEG decoders may round differently.
MOST_LEVELS, MOST_POINTS = 2, 0.5


def write_pictures(photos: Path, folder: Path) -> None:
    folder.mkdir()
    for name in ["chelsea.png", "coffee.png", "rocket.jpg", "camera.png", "logo.png"]:
        shutil.copy(photos / name, folder)
    cat = Image.open(photos / "chelsea.png")
    cat.resize((90, 61)).save(folder / "small.png")
    cat.resize((2001, 3003)).save(folder / "large.jpg")
    cat.save(folder / "progressive.jpg", progressive=True)
    cat.convert("L").save(folder / "grey.jpg")
    cat.convert("CMYK").save(folder / "cmyk.jpg")
    cat.quantize().save(folder / "palette.png", transparency=0)
    Image.fromarray(np.array(cat.convert("L"), np.uint16) * 257).save(folder / "deep.png")
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        cat.save(folder / f"turned{orientation}.jpg", exif=exif)
    cat.putalpha(Image.radial_gradient("L").resize(cat.size))
    cat.save(folder / "faded.png")


def decode(file: Path) -> NDArray[Any]:
    picture = ImageOps.exif_transpose(Image.open(file))
    if picture.mode == "I;16":
        picture = Image.fromarray((np.array(picture) >> 8).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    picture = Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    width, height = (side * RESIZE // min(picture.size) for side in picture.size)
    left, top = (round((side - CROP) / 2) for side in (width, height))
    scaled = np.array(picture.resize((width, height), Image.Resampling.BICUBIC), np.float32)
    return scaled[top : top + CROP, left : left + CROP]


def percentages(session: onnxruntime.InferenceSession, pixels: NDArray[Any]) -> NDArray[Any]:
    planes = ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1).astype(np.float32)
    odds = np.exp(session.run(None, {"input": planes[None]})[0][0])
    return np.asarray(100 * odds / odds.sum())


def check(photos: Path, plugin: str, opweave: list[str], folder: Path) -> None:
    write_pictures(photos, folder / "pictures")
    subprocess.run([sys.executable, EXAMPLE / "resnet18.py", folder], check=True)
    classes = (folder / "classes.txt").read_text(encoding="utf-8").splitlines()
    # The shipped pipeline, with one more output.
    pipeline = (EXAMPLE / "pipeline.toml").read_text(encoding="utf-8")
    pipeline = pipeline.replace("outputs = {", 'outputs = { pixels = "decode",')
    (folder / "pipeline.toml").write_text(pipeline, encoding="utf-8")
    arguments = ["--data", f"{folder}/pictures", "--batch", "3", "--clones", "2"]
    arguments += ["--plugin", plugin, "--output", f"{folder}/results.jsonl"]
    subprocess.run([*opweave, "run", folder / "pipeline.toml", *arguments], check=True)
    rows = map(json.loads, (folder / "results.jsonl").read_bytes().splitlines())
    results = {row["name"]: row for row in rows}

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / "resnet18.onnx")
    wrong = []
    for file in sorted((folder / "pictures").iterdir()):
        result, pixels = results[file.name], decode(file)
        expected = percentages(session, pixels)
        levels = np.abs(result["pixels"] - pixels).max()
        # Each class must have its own probability, and that of its place. Close ones may swap.
        best = re.findall(r"(?:, )?(.+?) ([\d.]+)%", result["best"])
        points = max(
            max(abs(float(found) - expected[classes.index(name)]), abs(float(found) - of_place))
            for (name, found), of_place in zip(best, np.sort(expected)[:-4:-1], strict=True)
        )
        print(f"{file.name:16} within {levels:.0f} levels, {points:.2f} points: {result['best']}")
        if not (levels <= MOST_LEVELS and points <= MOST_POINTS):
            wrong.append(file.name)
    # Both sides share the model file, so only this shows that it and its classes are right.
    for name, shown in {"chelsea.png": "cat", "coffee.png": "espresso"}.items():
        if shown not in results[name]["best"]:
            wrong.append(name)
    if wrong:
        raise SystemExit(f"wrong: {', '.join(wrong)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(sys.argv[1]), sys.argv[2], sys.argv[3:], Path(scratch))
