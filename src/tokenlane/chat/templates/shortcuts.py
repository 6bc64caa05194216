"""Jinja's compiler, with plain Python in place of the sandbox's general path where that is safe.

Each short cut tests the value's exact type as the template runs, and otherwise takes that path.
"""

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame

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
