"""Recognises the errors that come from the installed packages, whatever the model is."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import re
import traceback
from pathlib import Path
from types import FrameType

from kernels_probe import loading

from . import names

UNDEFINED = re.compile(r"name '(\w+)' is not defined")


def fault_behind(error: Exception) -> Exception | None:
    """Gives an error that names the package at fault, or None where the model or the simulation may be."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ImportError) and frames[-1].f_globals is vars(loading):
        return error  # the release lacks a setting
    if _package_of(frames[-1]) != names.PACKAGE:
        return None
    if undefined := isinstance(error, NameError) and UNDEFINED.match(str(error)):
        return _of_skipped_import(error, undefined[1], frames[-1])
    if isinstance(error, (ValueError, TypeError)) and _package_of(frames[-2]) == names.DISPATCHER:
        caller, called = (f"{name} {importlib.metadata.version(name)}" for name in (names.DISPATCHER, names.PACKAGE))
        words = f"{caller} makes a call that {called} refuses. {type(error).__name__}: {error}"
        return ImportError(words).with_traceback(error.__traceback__)
    return None


def _of_skipped_import(error: Exception, name: str, frame: FrameType) -> Exception:
    """Finds the package of a name. transformers imports one only where it is installed, and may use it regardless."""
    tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level)
    modules = (str(node.module) for node in imports if any(name == (each.asname or each.name) for each in node.names))
    package = next(modules, names.PACKAGE).partition(".")[0]
    if importlib.util.find_spec(package):
        return error
    missing = ModuleNotFoundError(f"NameError: {error}, since {package} is not installed", name=package)
    return missing.with_traceback(error.__traceback__)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
