"""The manual's code, and the stubs."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from support import LIBRARIES, PATIENCE, ROOT


@pytest.mark.parametrize("page", ["python.md", "python-operators.md"])
def test_the_manuals_code_runs(page: str) -> None:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    Path("manual.py").write_text("\n".join(blocks))
    Path("plugins").symlink_to(ROOT / "plugins")
    Path("target").mkdir()
    Path("target/release").symlink_to(LIBRARIES)
    subprocess.run([sys.executable, "manual.py"], check=True, timeout=PATIENCE)


def test_the_installed_stubs_agree_with_the_module() -> None:
    assert files("opweave").joinpath("py.typed").is_file()
    Path("optional").write_text("opweave.torch")  # It cannot be imported without PyTorch.
    options = ["--mypy-config-file", ROOT / "mypy.ini", "--allowlist=optional"]
    stubtest = [sys.executable, "-m", "mypy.stubtest", "opweave", "--ignore-unused-allowlist"]
    subprocess.run(stubtest + options, check=True)
