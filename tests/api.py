"""python -m tests.api: writes docs/api.md from the docstrings, and prints the signatures."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from types import MethodDescriptorType

ROOT = Path(__file__).parents[1]
MODULES = [
    *("exeunt", "exeunt.events", "exeunt.testing", "exeunt.ray", "exeunt.otel"),
    *("exeunt.charts", "exeunt.chart_actor", "exeunt.durable", "exeunt.store"),
    *("exeunt.entities", "exeunt.futures", "exeunt.sessions", "exeunt.mcp", "exeunt.swarm"),
]
# Users are given these, and never make one.
GIVEN = {
    *("ActorInfo", "Address", "ChildInfo", "Context", "Deferred", "Delay", "Handle", "Inbox"),
    *("Instance", "Invocation", "Job", "Monitor", "Pool", "Process", "Ref", "Reply", "Result"),
    *("EntityRef", "ReplyStream", "Snapshot", "Spec", "Stream", "Task", "Timer", "Trace", "Work"),
}


class Shown(str):
    __repr__ = str.__str__


def parameters(function):
    """With no annotations, which may be refined, and no defaults that are not plain values."""

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and ("<" in repr(default) or callable(default)):
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    kept = [p for p in inspect.signature(function).parameters.values() if p.name[0] != "_"]
    bound = bool(kept) and kept[0].name in ("self", "cls")
    return str(inspect.Signature([bare(parameter) for parameter in kept[bound:]]))


def ours(value):
    return getattr(value, "__module__", "").startswith("exeunt")


def assigned(cls):
    init = vars(cls).get("__init__")
    written = inspect.isfunction(init) and not dataclasses.is_dataclass(cls)
    return re.findall(r"self\.(\w+)(?::.*?)? = ", inspect.getsource(init)) if written else []


def members(cls, public):
    """Its own, and those of its private bases."""
    found = {}
    for base in reversed(cls.__mro__):
        if ours(base) and (base is cls or base not in public):
            names = [*inspect.get_annotations(base), *vars(base), *assigned(base)]
            found |= {name: vars(base).get(name) for name in names if name[0] != "_"}
    return found


def describe(name, value, public):
    """A signature and a docstring for `value`, and for each of its members."""
    if not inspect.isclass(value):
        waits = "async " * inspect.iscoroutinefunction(value)
        yield f"{waits}{name}{parameters(value)}", inspect.getdoc(value)
        return
    made = name not in GIVEN and (ours(value.__init__) or dataclasses.is_dataclass(value))
    known = [base for base in value.__mro__[1:] if base in public or not ours(base)]
    errors = [base.__name__ for base in known[:1] if issubclass(base, BaseException)]
    call = parameters(value.__init__) if made and not errors else ""
    bases = f" < {', '.join(errors)}" if errors else ""
    yield f"class {name}{call}{bases}", inspect.getdoc(value)
    for key, member in members(value, public).items():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) or isinstance(function, MethodDescriptorType):  # compiled
            waits = "async " * inspect.iscoroutinefunction(function)
            yield f"{waits}{name}.{key}{parameters(function)}", function.__doc__
        else:
            yield f"{name}.{key}", member.__doc__ if isinstance(member, property) else None


def surface():
    modules = [importlib.import_module(name) for name in MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    for module in modules:
        for name in module.__all__:
            yield module, name, list(describe(name, getattr(module, name), public))


def signatures():
    return [f"{module.__name__}: {line}" for module, _, rows in surface() for line, _ in rows]


def prose(docstring):
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(docstring), flags=re.MULTILINE)
    return re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE).replace(" " * 8, "  ")


def reference():
    lines = ["# API reference", "", "Built from the docstrings by `make api`. All else is private."]
    last = None
    for module, name, ((signature, docstring), *rest) in surface():
        if module is not last:
            lines += ["", f"## `{(last := module).__name__}`"]
        lines += ["", f"### {name}", "", f"`{signature}`", "", prose(docstring)]
        told = [(line.replace(f"{name}.", "", 1), doc) for line, doc in rest]
        if fields := [f"`{line}`" for line, doc in told if not doc and "(" not in line]:
            lines += ["", f"It has {', '.join(fields)}."]
        if rows := [(line, doc or "") for line, doc in told if doc or "(" in line]:
            lines += ["", "| Member | |", "|---|---|"]
            lines += [f"| `{line}` | {' '.join(prose(doc).split())} |" for line, doc in rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(reference(), encoding="utf-8")
    print(*signatures(), sep="\n")
