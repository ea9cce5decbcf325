"""Reads a chat template's Jinja code, to find what it can react to in a conversation."""

import re
from collections.abc import Iterator

import jinja2
from jinja2 import nodes

from pitstop.errors import InputError

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")  # transformers' own; it writes nothing
_COUNTING = {"cycle", "cycler", "odd", "even", "divisibleby", "batch", "slice", "random"}
_SEARCHING = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "find", "rfind", "count"}


class TemplateCode:
    """Knows the strings that a template looks for, and whether it counts messages."""

    def __init__(self, source: str) -> None:
        try:
            tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the model's chat template is not valid Jinja: {error}") from None
        code = list(_code_for_messages(tree, {macro.name: macro for macro in tree.find_all(nodes.Macro)}))
        # A template can react only to its strings, and to a text's length.
        self.literals = sorted(set(_strings(tree)))
        # These are the strings that it searches a text for, such as `</think>`.
        self.cues = sorted(cue for cue in _cues(code) if cue.strip())
        # Such a template may treat the tenth turn unlike the ninth, which no short conversation would show.
        self.counts = any(map(_counts, code))


def _code_for_messages(parent: nodes.Node, macros: dict[str, nodes.Macro]) -> Iterator[nodes.Node]:
    """Yields the code that can shape the text of messages, with that of each macro that it uses."""
    for node in parent.iter_child_nodes():
        match node:
            case nodes.Macro() | nodes.Keyword(key="indent") | nodes.For(iter=nodes.Name(name="tools")):
                continue
            case nodes.Call(node=nodes.Name(name=macro)) if _names(node) - {macro} == {"tools"}:
                continue
            case nodes.Compare(expr=nodes.Filter(name="length", node=nodes.Getitem(arg=nodes.Const(value=str(key))))):
                if key.endswith("call_id"):  # Mistral's wants nine characters
                    continue
            case nodes.If() if _only_raises(node):
                continue
            case nodes.Name(name=name) if name in macros:
                yield from _code_for_messages(macros.pop(name), macros)
        yield node
        yield from _code_for_messages(node, macros)


def _only_raises(branch: nodes.If) -> bool:
    """Tells whether an `if` does nothing but refuse a conversation, as one whose roles do not alternate."""
    if branch.elif_ or branch.else_ or not all(isinstance(node, nodes.Output) for node in branch.body):
        return False
    return any("raise_exception" in _names(node) for node in branch.body)


def _counts(node: nodes.Node) -> bool:
    """Tells whether code could count. The numbers 0 and 1 do not: they reach a message's neighbours and the ends."""
    match node:
        case nodes.Const(value=int(number) | float(number)):
            return number not in (0, 1)
        case nodes.Filter(name="int" | "float"):  # of a message's text, it is no count
            return not isinstance(node.node, nodes.Getitem | nodes.Getattr)
        case nodes.Filter(name=name) | nodes.Test(name=name) | nodes.Name(name=name) | nodes.Getattr(attr=name):
            return name in _COUNTING
    return False


def _cues(code: list[nodes.Node]) -> set[str]:
    sought: list[nodes.Node] = []
    for node in code:
        match node:
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin")]):
                sought.append(node.expr)
            case nodes.Call(node=nodes.Getattr(attr=method)) if method in _SEARCHING:
                sought += node.args
    variables = {name for node in sought for name in _names(node)}
    for node in code:
        match node:
            case nodes.Assign(target=nodes.Name(name=name), node=nodes.Const() | nodes.List()) if name in variables:
                sought.append(node)
            case nodes.For(target=nodes.Name(name=name), iter=nodes.List()) if name in variables:
                sought.append(node.iter)
    return {string for node in sought for string in _strings(node)}


def _names(node: nodes.Node) -> set[str]:
    return {found.name for found in [node, *node.find_all(nodes.Name)] if isinstance(found, nodes.Name)}


def _strings(node: nodes.Node) -> list[str]:
    values = [found.value for found in [node, *node.find_all(nodes.Const)] if isinstance(found, nodes.Const)]
    return [value for value in values if isinstance(value, str) and value]
