"""Jinja's compiler, changed so that a template charges its `Budget` and reads plain dicts fast."""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, find_undeclared

from tokenlane.chat.jinja.loop import LOOP_ATTRIBUTES

_TERMS_A_CHARGE = 8
_INLINE_TESTS = {
    "string": "isinstance(..., str)",
    "defined": "(not isinstance(..., Undefined))",
    "undefined": "isinstance(..., Undefined)",
}


def _through_budget(method: str) -> Callable[[CodeGenerator, nodes.BinExpr, Frame], None]:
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
    def visit(self: CodeGenerator, node: nodes.Expr, frame: Frame) -> None:
        if getattr(node, "ctx", "load") != "load" or not any(node.find_all(nodes.Name)):
            visit_plain(self, node, frame)
            return
        self.write("budget.made(")
        visit_plain(self, node, frame)
        self.write(")")

    return visit


class BoundedGenerator(CodeGenerator):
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
        self.writeline("LoopContext = lambda *args: environment.start_loop(budget, *args)")

    def pop_assign_tracking(self, frame: Frame) -> None:
        if frame.toplevel:
            super().pop_assign_tracking(frame)
        else:  # Jinja would record the names for functions that take the context. We have none.
            self._assign_stack.pop()

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        # A loop whose body uses `loop` goes through `start_loop`, which meters it.
        if node.test or not find_undeclared(node.body, ["loop"]):
            node.iter = nodes.Call(nodes.ContextReference(), [node.iter], [], None, None)
        super().visit_For(node, frame)

    def visit_Add(self, node: nodes.BinExpr, frame: Frame) -> None:
        self.write("budget.made(")
        self._write_sum(node, frame)
        self.write(")")

    def _write_sum(self, node: nodes.BinExpr, frame: Frame) -> None:
        """A few terms are added before the result is charged: they cannot grow far."""
        terms, rest = [node.right], node.left
        while isinstance(rest, nodes.Add) and len(terms) < _TERMS_A_CHARGE:
            terms.append(rest.right)
            rest = rest.left
        self.visit(rest, frame)
        for term in reversed(terms):
            self.write(" + ")
            self.visit(term, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _INLINE_TESTS or node.args or node.kwargs:
            super().visit_Test(node, frame)
            return
        before, after = _INLINE_TESTS[node.name].split("...")
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        if isinstance(node.node, nodes.ContextReference):  # Only `visit_For` makes such a call.
            self.write("budget.each(")
            self.visit(node.args[0], frame)
        else:
            self.write("environment.invoke(budget, ")
            self.visit(node.node, frame)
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

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in LOOP_ATTRIBUTES and getattr(node.node, "name", None) == "loop":
            name = self.temporary_identifier()
            self.write(f"({name}.{node.attr} if type({name} := ")
            self.visit(node.node, frame)
            self.write(
                f") is environment.ListLoop else environment.getattr({name}, {node.attr!r}))"
            )
        elif hasattr(dict, node.attr):
            super().visit_Getattr(node, frame)
        else:
            self._read_key(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._read_key(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _read_key(self, owner: nodes.Expr, key: str, general: str, frame: Frame) -> None:
        """A key of a plain dict is safe to read, so it skips the sandbox's general path."""
        name = self.temporary_identifier()
        self.write(f"({name}[{key!r}] if type({name} := ")
        self.visit(owner, frame)
        self.write(f") is dict and {key!r} in {name} else environment.{general}({name}, {key!r}))")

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
