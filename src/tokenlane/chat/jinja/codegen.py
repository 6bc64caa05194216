"""Jinja's compiler, changed so that a template charges its `Budget` and reads plain dicts fast."""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame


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
    visit_Add = _through_budget("add")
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

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        node.iter = nodes.Call(nodes.ContextReference(), [node.iter], [], None, None)
        super().visit_For(node, frame)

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
        if hasattr(dict, node.attr):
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
