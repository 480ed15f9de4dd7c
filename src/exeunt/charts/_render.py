"""A chart as a diagram, in Mermaid and in DOT. Names are only ever put into labels, escaped."""

from __future__ import annotations

from collections.abc import Iterator

from exeunt._text import one_line
from exeunt.charts._tree import Call, Edge, Node, Tree


def mermaid(tree: Tree) -> str:
    lines = ["stateDiagram-v2", *_mermaid_inside(tree.root, "  ")]
    for source, target, label in _arrows(tree):
        lines.append(f"  {_id(source)} --> {_id(target)}: {_for_mermaid(label)}")
    if any(tree.root in (source, target) for source, target, _ in _arrows(tree)):
        lines.insert(1, f'  state "{_for_mermaid(tree.root.id)}, in any state" as {_id(tree.root)}')
    return "\n".join(lines)


def _mermaid_inside(node: Node, indent: str) -> Iterator[str]:
    if node.kind == "compound":
        yield f"{indent}[*] --> {_id(node.defaults[0])}"
    for index, child in enumerate(node.states.values()):
        if index and node.kind == "parallel" and node.parent is not None:
            yield f"{indent}--"
        declaration = f'{indent}state "{_for_mermaid(_title(child))}" as {_id(child)}'
        if child.states:
            yield from (f"{declaration} {{", *_mermaid_inside(child, f"{indent}  "), f"{indent}}}")
        else:
            yield declaration
        if child.kind == "final":
            yield f"{indent}{_id(child)} --> [*]"


def dot(tree: Tree) -> str:
    lines = ["digraph {", "  compound=true", "  node [shape=box, style=rounded]"]
    lines += _dot_state(tree.root, "  ")
    for source, target, label in _arrows(tree):
        options = [f"label={_for_dot(label)}"]
        for end, node, other in (("ltail", source, target), ("lhead", target, source)):
            if node.states and other is not node and other not in node:
                options.append(f"{end}=cluster_{_id(node)}")
        lines.append(f"  {_id(source)} -> {_id(target)} [{', '.join(options)}]")
    return "\n".join([*lines, "}"])


def _dot_state(node: Node, indent: str) -> Iterator[str]:
    label = f"label={_for_dot(_title(node))}"
    if not node.states:
        shape = {"final": ", peripheries=2", "history": ", shape=circle"}.get(node.kind, "")
        yield f"{indent}{_id(node)} [{label}{shape}]"
        return
    style = "dashed" if node.parent and node.parent.kind == "parallel" else "rounded"
    yield f"{indent}subgraph cluster_{_id(node)} {{"
    yield f"{indent}  {label}; style={style}"
    yield f"{indent}  {_id(node)} [shape=point]"
    for child in node.states.values():
        yield from _dot_state(child, f"{indent}  ")
    for first in node.defaults:
        yield f"{indent}  {_id(node)} -> {_id(first)}"
    yield f"{indent}}}"


def _arrows(tree: Tree) -> Iterator[tuple[Node, Node, str]]:
    for node in tree.nodes:
        for edge in node.edges:
            for target in edge.targets or [node]:
                yield node, target, _label(edge)


def _label(edge: Edge) -> str:
    label = edge.event or "always"
    if delay := edge.source.delays.get(label):
        label = f"after {delay.name}{'' if delay.params is None else ' ms'}"
    elif label.startswith("xstate.done.state."):
        label = "done"
    for word in ("done", "error"):
        id = edge.event.removeprefix(f"xstate.{word}.actor.")
        if id != edge.event and id in edge.source.invokes:
            label = f"{edge.source.invokes[id].name} {word}"
    label += f" [{_guard(edge.guard)}]" if edge.guard else ""
    return label + (f" / {', '.join(call.name for call in edge.actions)}" if edge.actions else "")


def _guard(call: Call) -> str:
    return f"{call.name}({', '.join(map(_guard, call.operands))})" if call.operands else call.name


def _title(node: Node) -> str:
    return ("H*" if node.deep else "H") if node.kind == "history" else node.key or node.id


def _id(node: Node) -> str:
    return f"s{node.order}"


def _for_mermaid(text: str) -> str:
    return "".join(c if c.isalnum() or c in " .,/-" else f"#{ord(c)};" for c in one_line(text))


def _for_dot(text: str) -> str:
    escaped = one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
