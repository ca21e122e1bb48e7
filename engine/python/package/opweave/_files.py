"""Telling whether the files of a pickled predictor are those that it was made from."""

import hashlib
import os
from functools import cached_property

from opweave._opweave import error

# Stands for the content of a file that changed before it was asked for.
_LOST = ""


class Files:
    """Files that have just been read. Only a pickle needs their digests, so those come later."""

    def __init__(self, paths: list[str]) -> None:
        self._versions = [(path, _version(path)) for path in paths]

    @cached_property
    def digests(self) -> list[str]:
        """One for each file as it was read."""
        return [_digest(path, version) for path, version in self._versions]

    def check(self, expected: list[str]) -> None:
        """Raises `Error` unless these are the digests."""
        # If there are more or fewer, the file that names them has changed.
        for (path, _), found, wanted in zip(self._versions, self.digests, expected, strict=False):
            if found != wanted or wanted == _LOST:
                why = f"{path} has changed since the pickled predictor was made; make a new one"
                raise error("invalid_input", why)


def _version(path: str) -> tuple[int, ...] | None:
    try:
        file = os.stat(path)
    except OSError:
        return None
    return file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns


def _digest(path: str, version: tuple[int, ...] | None) -> str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError:
        return _LOST
    return digest.hexdigest() if _version(path) == version else _LOST
