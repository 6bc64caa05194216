"""One compiled chat template."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cache
from itertools import repeat
from math import inf
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.runtime import Context
from jinja2.utils import missing

from tokenlane.chat.cache import NO_CACHE, SaltedCache
from tokenlane.chat.templates import rewrites
from tokenlane.chat.templates.budget import Budget, Overrun
from tokenlane.chat.templates.sandbox import Refusal, Sandbox, runtime
from tokenlane.errors import InvalidInput

MAX_SOURCE_CHARS = 256 * 1024
_CUTTERS = ("split", "replace", "partition", "strip", "remove", "trim")
_TESTERS = ("startswith", "endswith")
# Templates slice a few items off a list, or look at the first characters of a text.
_LONGEST_PEEK = 16
_sandbox = cache(Sandbox)
_MISSING = repeat(missing).__next__

# The variable that holds a `WrittenTools`. No template can spell this name.
WRITTEN_TOOLS = "written tools"


class _Run(Context):
    budget: Budget
    cache: SaltedCache
    written: Mapping[int, str]

    def derived(self, locals: dict[str, Any] | None = None) -> Context:
        """The context of a scoped block, which also sees the variables of the loops around it."""
        given = {name: value for name, value in (locals or {}).items() if value is not missing}
        run = copy(self)
        run.vars = self.vars | given
        return run


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_CHARS:
            raise _invalid(f"has {len(source)} characters, and the limit is {MAX_SOURCE_CHARS}")
        self.source = source
        self._sandbox = sandbox = _sandbox()
        try:
            tree = rewrites.parse(sandbox, source)
            self.names = {node.name for node in tree.find_all(nodes.Name)}
            # Every string that the template can write, and those that it cuts out of other text.
            self.literals = _literals(tree)
            attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
            self.keys = frozenset(attributes | self.literals)
            self.separators = _first_arguments(tree, _CUTTERS)
            # With those, the strings that it looks for in a text.
            self.sought = self.separators | _first_arguments(tree, _TESTERS) | _members(tree)
            # Whether it plainly cuts something to a length, and how long a less plain limit can be.
            self.shortens = _shortens(tree)
            self.largest_number = _largest_number(tree)
            compiled = sandbox.from_string(tree)
            self._write = compiled.root_render_func
            self._blocks = compiled.blocks
            self._write.__globals__.update(runtime())
        except TemplateSyntaxError as error:
            raise _invalid(f"is not valid Jinja: {error.message} (line {error.lineno})") from None
        except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise _invalid(f"cannot be compiled ({error})") from None

    def render(self, variables: dict[str, Any]) -> str:
        """`variables` must be plain JSON values: a template can call their methods."""
        return "".join(self.pieces(variables, NO_CACHE))

    def pieces(self, variables: dict[str, Any], cache: SaltedCache) -> list[str]:
        """As `render`, with the text in the pieces in which the template wrote it."""
        names = defaultdict(_MISSING, self._sandbox.globals | variables)
        run = _Run(self._sandbox, names, None, self._blocks)
        if not self._blocks:
            # Nothing is assigned in the context then, so one look-up finds any name.
            run.resolve_or_missing = names.__getitem__  # type: ignore[method-assign, assignment]
        run.budget = Budget(variables)
        run.cache = cache
        run.written = variables.get(WRITTEN_TOOLS, {})
        try:
            return run.budget.collect(self._write(run))
        except Refusal as error:
            problem = f"refuses this conversation: {error}"
        except Overrun:
            raise
        except RecursionError:
            problem = "was stopped: it calls itself without end."
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"cannot express this conversation ({type(error).__name__}: {error})"
        raise InvalidInput(f"The chat template {problem:.500}", param="messages")


def _invalid(problem: str) -> InvalidInput:
    return InvalidInput(f"The chat template {problem}.", param="chat_template")


def _literals(tree: nodes.Node) -> set[str]:
    texts = {node.data for node in tree.find_all(nodes.TemplateData)}
    return texts | {n.value for n in tree.find_all(nodes.Const) if isinstance(n.value, str)}


def _shortens(tree: nodes.Node) -> bool:
    if any(node.name == "truncate" for node in tree.find_all(nodes.Filter)):
        return True
    return max(_numbers_in(tree.find_all(nodes.Slice)), default=0) > _LONGEST_PEEK


def _largest_number(tree: nodes.Node) -> float:
    """It allows for a limit that is computed, as in `32 * 1024`."""
    if tree.find(nodes.Pow):
        return inf
    factor = max([1, *_numbers_in(tree.find_all(nodes.Mul))])
    return max(_numbers_in([tree]), default=0) * factor


def _numbers_in(trees: Iterable[nodes.Node]) -> list[int]:
    constants = (node.value for tree in trees for node in tree.find_all(nodes.Const))
    return [value for value in constants if type(value) is int]


def _members(tree: nodes.Node) -> set[str]:
    """The strings that stand before `in` or `not in`."""
    tests = (node for node in tree.find_all(nodes.Compare) if node.ops[0].op in ("in", "notin"))
    return {str(test.expr.value) for test in tests if isinstance(test.expr, nodes.Const)}


def _first_arguments(tree: nodes.Node, methods: tuple[str, ...]) -> set[str]:
    """The first arguments of these methods and their kin, followed through variables."""
    assigned: dict[str, set[str]] = {}
    for assign in tree.find_all(nodes.Assign):
        if isinstance(assign.target, nodes.Name) and isinstance(assign.node, nodes.Const):
            assigned.setdefault(assign.target.name, set()).add(str(assign.node.value))
    found: set[str] = set()
    calls: list[nodes.Call | nodes.Filter] = [
        *tree.find_all(nodes.Call),
        *tree.find_all(nodes.Filter),
    ]
    for call in calls:
        name = call.name if isinstance(call, nodes.Filter) else getattr(call.node, "attr", "")
        if call.args and any(method in name for method in methods):
            if isinstance(argument := call.args[0], nodes.Const):
                found.add(str(argument.value))
            elif isinstance(argument, nodes.Name):
                found |= assigned.get(argument.name, set())
    return found - {""}
