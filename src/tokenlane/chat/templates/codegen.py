"""Jinja's compiler, changed so that a template charges its `Budget`, and runs faster.

Each shortcut tests a value's exact type as the template runs, and otherwise takes the sandbox's
general path.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any, cast

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, find_undeclared

from tokenlane.chat.templates.budget import FREE_CHARS

# Methods that change nothing, and whose result is no larger than their owner.
PLAIN_METHODS = {
    **dict.fromkeys(
        ("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "find"), "str"
    ),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
_OF_LOOP = {
    "index0": "{0}.index0",
    "index": "{0}.index0 + 1",
    "first": "{0}.index0 == 0",
    "last": "{0}.index0 + 1 == {0}.length",
}
_OF_DICT = "({0}[{1}] if {1} in {0} else absent[{1}])"
_TESTS = {
    "string": "isinstance(..., str)",
    "defined": "(not isinstance(..., Undefined))",
    "undefined": "isinstance(..., Undefined)",
}
_TERMS_A_CHARGE = 8


class ShortcutGenerator(CodeGenerator):
    """Its code needs the names in `sandbox.runtime`."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespaces = {ref.name for ref in node.find_all(nodes.NSRef)}
        self._has_blocks = node.find(nodes.Block) is not None
        super().visit_Template(node, frame)

    def pop_assign_tracking(self, frame: Frame) -> None:
        # Jinja copies each assigned name into the context, where only a block would read it.
        if self._has_blocks:
            super().pop_assign_tracking(frame)
        else:
            self._assign_stack.pop()

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _TESTS or node.args or node.kwargs:
            super().visit_Test(node, frame)
            return
        before, after = _TESTS[node.name].split("...")
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        owner = node.node.name if isinstance(node.node, nodes.Name) else None
        if owner == "loop" and node.attr in _OF_LOOP:
            kind = "ListLoop"
            quick = _OF_LOOP[node.attr]
        elif owner in self._namespaces:
            kind = "Variables"
            quick = "{0}.__dict__.get({1}, absent[{1}])"
        elif not hasattr(dict, node.attr):
            kind = "dict"
            quick = _OF_DICT
        else:
            super().visit_Getattr(node, frame)
            return
        self.by_type(node.node, node.attr, kind, quick, "environment.getattr({0}, {1})", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(key, str) and not hasattr(dict, key):
            self.by_type(node.node, key, "dict", _OF_DICT, "environment.getitem({0}, {1})", frame)
        else:
            super().visit_Getitem(node, frame)

    def by_type(
        self, owner: nodes.Expr, key: str, kind: str, quick: str, general: str, frame: Frame
    ) -> None:
        """Write code that runs `quick` if the owner's type is `kind`, and otherwise `general`.

        In both, {0} stands for the owner and {1} for the quoted key.
        """
        name = self.temporary_identifier()
        self.write(f"({quick.format(name, repr(key))} if type({name} := ")
        self.visit(owner, frame)
        self.write(f") is {kind} else {general.format(name, repr(key))})")


def _through_budget(method: str) -> Callable[[CodeGenerator, nodes.BinExpr, Frame], None]:
    """A visitor that writes a call of that method of `Budget` in place of an operator."""

    def visit(self: CodeGenerator, node: nodes.BinExpr, frame: Frame) -> None:
        self.write(f"budget.{method}(")
        self.visit(node.left, frame)
        self.write(", ")
        self.visit(node.right, frame)
        self.write(")")

    return visit


def _charged(
    visit_plain: Callable[..., None],
) -> Any:
    """A visitor that charges for a list, tuple or dict, unless it holds only constants."""

    def visit(self: CodeGenerator, node: nodes.Expr, frame: Frame) -> None:
        if getattr(node, "ctx", "load") != "load" or not any(node.find_all(nodes.Name)):
            visit_plain(self, node, frame)
            return
        self.write("budget.made(")
        visit_plain(self, node, frame)
        self.write(")")

    return visit


def _is_plain(method: nodes.Getattr, call: nodes.Call, has_caller: bool) -> bool:
    unusual = has_caller or call.kwargs or call.dyn_args or call.dyn_kwargs
    return method.attr in PLAIN_METHODS and not unusual


def _terms(node: nodes.BinExpr) -> list[nodes.Expr]:
    """The last few terms of a sum, after the sum of all the others."""
    terms = [node.right]
    rest = node.left
    while isinstance(rest, nodes.Add) and len(terms) < _TERMS_A_CHARGE:
        terms.append(rest.right)
        rest = rest.left
    return [rest, *reversed(terms)]


class BoundedGenerator(ShortcutGenerator):
    visit_Mul = _through_budget("multiply")
    visit_Pow = _through_budget("power")
    visit_Mod = _through_budget("modulo")
    visit_List = _charged(CodeGenerator.visit_List)
    visit_Tuple = _charged(CodeGenerator.visit_Tuple)
    visit_Dict = _charged(CodeGenerator.visit_Dict)

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("budget = context.budget")
        self.writeline("concat = budget.output")
        self.writeline("LoopContext = partial(start_loop, budget)")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        # A loop whose body uses `loop` goes through `start_loop`, which watches the clock. Any
        # other gets a made-up call around its items, which `visit_Call` writes as `budget.each`.
        if node.test or not find_undeclared(node.body, ["loop"]):
            node.iter = nodes.Call(nodes.ContextReference(), [node.iter], [], None, None)
        super().visit_For(node, frame)

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        """A sum is charged once for every few terms, since so few cannot make it much larger."""
        name = self.temporary_identifier()
        self.write(f"({name} if type({name} := ")
        for index, term in enumerate(_terms(node)):
            self.write(" + " if index else "")
            self.visit(term, frame)
        self.write(f") is str and len({name}) < {FREE_CHARS} else budget.made({name}))")

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        """A sum that goes straight to the prompt may go in pieces."""
        escapes = frame.eval_ctx.volatile or frame.eval_ctx.autoescape
        if frame.buffer or frame.require_output_check or escapes:
            super().visit_Output(node, frame)
            return
        for is_sum, children in groupby(node.nodes, lambda child: isinstance(child, nodes.Add)):
            if not is_sum:
                super().visit_Output(nodes.Output(list(children)), frame)
                continue
            for child in children:
                self._output_terms(_terms(cast(nodes.Add, child)), frame)

    def _output_terms(self, terms: list[nodes.Expr], frame: Frame) -> None:
        """If all the terms are strings, each is a piece of its own.

        It is then the very object that earlier turns wrote, so nothing copies or hashes it again.
        """
        values = []
        types = []
        for term in terms:
            if isinstance(term, nodes.Const) and type(term.value) is str:
                values.append(repr(term.value))
                continue
            name = self.temporary_identifier()
            self.writeline(f"{name} = ", term)
            self.visit(term, frame)
            values.append(name)
            types.append(f"type({name})")
        self.writeline(f"if {' is '.join([*types, 'str'])}:")
        self.indent()
        for value in values:
            self.writeline(f"yield {value}")
        self.outdent()
        self.writeline(f"else: yield str(budget.made({' + '.join(values)}))")

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        function = node.node
        if isinstance(function, nodes.ContextReference):  # Only `visit_For` makes such a call.
            self.write("budget.each(")
            self.visit(node.args[0], frame)
        elif isinstance(function, nodes.Getattr) and _is_plain(function, node, forward_caller):
            general = "partial(environment.invoke, budget, environment.getattr({0}, {1}))"
            method = function.attr
            self.by_type(
                function.node, method, PLAIN_METHODS[method], f"{{0}}.{method}", general, frame
            )
            self.write("(")
            for argument in node.args:
                self.visit(argument, frame)
                self.write(", ")
        else:
            self.write("environment.invoke(budget, ")
            self.visit(function, frame)
            self.signature(node, frame, {"caller": "caller"} if forward_caller else None)
        self.write(")")

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self.write("budget.concat((")
        for value in node.nodes:
            self.visit(value, frame)
            self.write(", ")
        self.write("))")

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        if node.attr.startswith("_"):
            self.fail("a namespace cannot hold a name that starts with an underscore", node.lineno)
        super().visit_NSRef(node, frame)

    def _output_child_to_const(self, node: nodes.Expr, frame: Frame, finalize: Any) -> str:
        # Anything but a literal would be computed at compile time, outside the budget.
        if not isinstance(node, nodes.TemplateData | nodes.Const):
            raise nodes.Impossible
        return super()._output_child_to_const(node, frame, finalize)

    def _output_child_pre(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        # A macro's output piles up in a buffer before `Budget.output` sees any of it.
        self.write("(" if frame.buffer is None else "budget.made(")
        super()._output_child_pre(node, frame, finalize)

    def _output_child_post(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        super()._output_child_post(node, frame, finalize)
        self.write(")")
