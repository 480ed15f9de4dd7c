"""The rules, read from their source, so that a fault can be planted in the text."""

import sys
from importlib.resources import files
from types import ModuleType, SimpleNamespace
from typing import Any

MODULES = ("lifecycle", "signals", "edges", "restart")


def load(change: tuple[str, str] | None = None) -> Any:
    sources = {m: (files("exeunt._rules") / f"{m}.py").read_text("utf-8") for m in MODULES}
    if change is not None:
        if sum(source.count(change[0]) for source in sources.values()) != 1:
            raise LookupError(f"{change[0]!r} must stand exactly once in the rules.")
        sources = {name: source.replace(*change) for name, source in sources.items()}
    modules = {}
    for name, source in sources.items():
        module = modules[name] = ModuleType(f"explored_{name}")
        sys.modules[module.__name__] = module  # dataclasses look there
        exec(compile(source, name, "exec"), vars(module))
    return SimpleNamespace(**modules)
