"""The worker process of an isolated plugin.

The engine runs this as a file, so that a restart does not wait for NumPy to be imported.
"""

import os
import sys
from importlib import import_module

if __name__ == "__main__":
    if not __package__:
        sys.path.insert(0, os.path.dirname(__file__))
    if not import_module("opweave._opweave" if __package__ else "_opweave").serve_if_worker():
        sys.exit(
            "python -m opweave is the worker process of isolated plugins; the engine starts it"
        )
