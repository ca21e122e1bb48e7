"""Runs graphs of built-in and plugin tensor operators on the CPU and on CUDA."""

from opweave import _opweave
from opweave._engine import check_device
from opweave._opweave import Error
from opweave._plugin import Plugin
from opweave._predictor import Predictor, ValueInfo

__all__ = ["Error", "Plugin", "Predictor", "ValueInfo", "check_device"]
__version__: str = _opweave.VERSION

# Pickles name a class by its module, and must outlive the package's layout.
Plugin.__module__ = Predictor.__module__ = ValueInfo.__module__ = check_device.__module__ = __name__
