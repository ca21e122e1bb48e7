"""Runs graphs of built-in and plugin tensor operators on the CPU and on CUDA."""

from opweave import _opweave
from opweave._call import call
from opweave._engine import Stats, check_device, stats
from opweave._graph import Graph
from opweave._job import JobReport
from opweave._operator import Example, operator
from opweave._opweave import Error, GpuArray, is_cancelled
from opweave._plugin import Plugin, load_plugin
from opweave._predictor import Predictor, ValueInfo

__all__ = [
    "Error",
    "Example",
    "GpuArray",
    "Graph",
    "JobReport",
    "Plugin",
    "Predictor",
    "Stats",
    "ValueInfo",
    "call",
    "check_device",
    "is_cancelled",
    "load_plugin",
    "operator",
    "stats",
]
__version__: str = _opweave.VERSION

# Pickles name a class by its module, and must outlive the package's layout.
for _public in Example, Graph, JobReport, Plugin, Predictor, Stats, ValueInfo, check_device:
    _public.__module__ = __name__
