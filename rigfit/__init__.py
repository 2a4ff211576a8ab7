"""Fit very large GGUF models to the GPUs and RAM you own, and run them with llama.cpp.

The names in `__all__` are the public API (docs/python.md). Everything else is internal.
"""

# ruff: noqa: E402 (the check must come before the imports that it guards)
from rigfit.shadowing import require_own_packages

require_own_packages()

from fit.findings import Finding
from fit.plan import Plan
from gguf_tools.errors import DoesNotFitError, EngineError, InputError, RigfitError
from rigfit.api import load, plan

__version__ = "0.1.0"
__all__ = ["DoesNotFitError", "EngineError", "Finding", "InputError", "Plan", "RigfitError", "load", "plan"]
