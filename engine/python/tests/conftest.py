import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import Line

# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Each test works, and keeps its temporary files, outside the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def line() -> Iterator[Line]:
    line = Line()
    yield line
    line.close()
