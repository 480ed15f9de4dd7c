"""Finds the spec that `module:attr` or `file.py:attr` names."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from exeunt import Actor, Spec


class WrongTarget(click.ClickException):
    """A bad target, shown as one line. An error in the target's own code keeps its traceback."""

    exit_code = 2


def find(target: str) -> object:
    where, _, path = target.rpartition(":")
    if not where or not path:
        raise WrongTarget(f"{target!r} is not a target. Write module:attr or file.py:attr.")
    is_file = where.endswith(".py") or os.sep in where
    found: object = _import_file(Path(where)) if is_file else _import_module(where)
    for name in path.split("."):
        if not hasattr(found, name):
            raise WrongTarget(f"{where!r} has no {path!r}. Name something that it defines.")
        found = getattr(found, name)
    return found


def load(target: str, arguments: Sequence[str]) -> Spec[Any]:
    found = find(target)
    if isinstance(found, type) and issubclass(found, Actor):
        raise WrongTarget(f"{target!r} is a class, not a spec. Write {target + '.spec'!r}.")
    if callable(found):
        found = _call(target, found, arguments)
    elif arguments and isinstance(found, Spec):
        raise WrongTarget(f"{target!r} is a spec, so it takes no arguments. Make it a function.")
    if not isinstance(found, Spec):
        raise WrongTarget(f"{target!r} gave {type(found).__name__}, not a spec. Use Cls.spec(...).")
    return found


def _call(target: str, function: Any, arguments: Sequence[str]) -> object:
    if inspect.iscoroutinefunction(function):
        raise WrongTarget(f"{target!r} is async. Make it a plain function that returns a spec.")
    owner = getattr(function, "__self__", None)
    is_spec = isinstance(owner, type) and issubclass(owner, Actor) and function == owner.spec
    try:
        if is_spec:
            return function(*arguments)
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError) as error:
        raise WrongTarget(
            f"{target!r} cannot take the arguments {list(arguments)}: {error}"
        ) from None
    return function(*arguments)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
        raise WrongTarget(f"{name!r} is not a module's name. Write module:attr or file.py:attr.")
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise WrongTarget(f"There is no module {name!r}. For a file, write file.py:attr.") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise WrongTarget(f"There is no file {str(path)!r}.")
    if getattr(loaded := sys.modules.get(path.stem), "__file__", None) == str(path.resolve()):
        assert loaded is not None
        return loaded
    # It must not take the place of a module that is already in use.
    name = f"_exeunt_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise WrongTarget(f"{str(path)!r} is not a Python file. Write file.py:attr.")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
