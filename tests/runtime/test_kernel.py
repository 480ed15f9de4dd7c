"""Who may write what. These read the source, so they hold for the interpreted kernel too."""

import ast
from pathlib import Path

import pytest

import exeunt

PACKAGE = Path(exeunt.__file__).parent
KERNEL = PACKAGE / "_runtime" / "kernel.py"
OWNERS = ("BaseCell", "BaseNode", "Runner")
# The packages that can reach a cell or a node. import-linter keeps the rest away from them.
INSIDERS = ("_runtime", "_placement", "_supervision", "testing", "otel", "_cli")


def assignments(tree):
    """Each assignment to an attribute, with the class and the function that it stands in."""

    def visit(node, cls, function):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node.value), node.attr, cls, function
        match node:
            case ast.Call(call, [owner, ast.Constant(name), *_]) if "setattr" in ast.unparse(call):
                yield ast.unparse(owner), name, cls, function
        cls = node.name if isinstance(node, ast.ClassDef) else cls
        function = node.name if isinstance(node, ast.FunctionDef) else function
        for child in ast.iter_child_nodes(node):
            yield from visit(child, cls, function)

    return visit(tree, None, None)


def sources():
    paths = (path for name in INSIDERS for path in (PACKAGE / name).rglob("*.py"))
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def foreign_writes(trees):
    """Any `x.field = ...` counts, whatever `x` is, but for `self` in a class of another family."""
    inside = assignments(trees[KERNEL])
    fields = {name for of, name, cls, _ in inside if of == "self" and cls in OWNERS}
    assert {"busy", "mailbox", "life", "inbox", "coroutine"} <= fields
    classes = [n for tree in trees.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
    family = set(OWNERS)
    for _ in classes:
        heirs = {c.name for c in classes if any(getattr(b, "id", "") in family for b in c.bases)}
        if heirs <= family:
            break
        family |= heirs
    assert {"Cell", "Node", "Proxy", "PoolCell"} <= family
    return [
        f"{path.name}: {of}.{name}"
        for path, tree in trees.items()
        for of, name, cls, _ in assignments(tree)
        if path != KERNEL and name in fields and (of != "self" or cls in family)
    ]


def test_only_the_kernel_writes_the_fields_of_its_cells_nodes_and_runners():
    assert foreign_writes(sources()) == []


@pytest.mark.parametrize(
    "code",
    [
        "def f(cell): cell.busy = False",
        "def f(ref): x, ref._target.node.current = 1, None",
        "def f(cell): setattr(cell, 'mailbox', None)",
        "class Mine(Proxy):\n  def f(self): self.queued |= True",
    ],
)
def test_such_a_write_would_be_found(code):
    assert len(foreign_writes(sources() | {Path("mine.py"): ast.parse(code)})) == 1


def test_one_function_writes_life_and_one_begins_a_turn():
    writes = [write for tree in sources().values() for write in assignments(tree)]
    assert [(cls, function) for _, name, cls, function in writes if name == "life"] == [
        ("BaseCell", "set_life")
    ]
    beginners = {f for of, name, _, f in writes if name == "turn" and of != "self"}
    assert beginners == {"_begin_turn"}


def test_only_the_rules_make_a_life():
    calls = (n for tree in sources().values() for n in ast.walk(tree) if isinstance(n, ast.Call))
    assert [call for call in calls if ast.unparse(call.func).split(".")[-1] == "Life"] == []


def test_only_one_module_gives_a_watchdog_its_leases():
    callers = {
        path.name
        for path, tree in sources().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ("lease", "end_lease")
        if "_runtime" in path.parts
    }
    assert callers == {"leases.py"}
