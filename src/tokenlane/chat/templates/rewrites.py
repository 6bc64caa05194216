"""Changes to the trees of templates that could not write tool calls, or would be very slow."""

from jinja2 import Environment, nodes
from jinja2.visitor import NodeTransformer

# FireFunction takes its tools as a text, and fails without that text or the date.
_FIREFUNCTION_NAMES = {"functions", "datetime"}
_FIREFUNCTION_DEFAULTS = (
    '{% set functions = functions | default(tools | tojson(indent=4) if tools else "") %}'
    '{% set datetime = datetime | default(strftime_now("%b %d %Y")) %}'
)


def parse(environment: Environment, source: str) -> nodes.Template:
    tree = environment.parse(source)
    if "functools[" in source:
        names = {node.name for node in tree.find_all(nodes.Name)}
        if names >= _FIREFUNCTION_NAMES:
            tree.body[:0] = environment.parse(_FIREFUNCTION_DEFAULTS).body
    if ".append(" in source:
        _Queues(environment).visit(tree)
    namespaces = {ref.name for ref in tree.find_all(nodes.NSRef)} - {"loop"}
    for loop in tree.find_all(nodes.For):
        _end_search_early(loop, namespaces)
    return tree


def _end_search_early(loop: nodes.For, namespaces: set[str]) -> None:
    """Give a loop the `break` that its author did without.

    For each message, Gemma 4 and gpt-oss look through all the others, and go on looking after they
    have found what they sought. That takes time in the square of the messages.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=item),
            iter=nodes.Call(node=nodes.Name(name="range")) | nodes.Getitem(arg=nodes.Slice()),
            body=[nodes.If() as branch],
            test=None,
            else_=[],
        ):
            last = _last_branch(branch, namespaces - {item})
            if last is not None:
                last.append(nodes.Break(lineno=branch.lineno))


def _last_branch(branch: nodes.If, namespaces: set[str]) -> list[nodes.Node] | None:
    """Of an `if` that is a loop's whole body, the branch after which no round has any effect."""
    match branch:
        # A flag turns the body off, and so nothing can clear that flag again.
        case nodes.If(test=nodes.Getattr(node=nodes.Name(name=name)), body=[]):
            last = branch.body
        case nodes.If(
            test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name))), elif_=[], else_=[]
        ):
            last = branch.else_
        # The body can only set a flag, and has set it.
        case nodes.If(
            body=[nodes.Assign(target=nodes.NSRef(name=name), node=nodes.Const())],
            elif_=[],
            else_=[],
        ) if not branch.find(nodes.Call):
            last = branch.body
        case _:
            return None
    return last if name in namespaces else None


class _Queues(NodeTransformer):
    """Kimi K2 keeps a queue in a namespace, and the sandbox lets no list change.

    So `set x = ns.ids.append(item)` and `set x = ns.ids.pop(0)` give the namespace a new list.
    """

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def visit_Assign(self, node: nodes.Assign) -> list[nodes.Node]:
        match node:
            case nodes.Assign(
                target=nodes.Name(name=result),
                node=nodes.Call(
                    node=nodes.Getattr(
                        node=nodes.Getattr(node=nodes.Name(name=namespace), attr=attribute),
                        attr=method,
                    ),
                    args=[argument],
                ),
            ):
                queue = f"{namespace}.{attribute}"
                if method == "append":
                    return self._append(result, queue, argument)
                if method == "pop" and argument == nodes.Const(0):
                    return self._statements(f"{result} = {queue}[0]", f"{queue} = {queue}[1:]")
        return [node]

    def _append(self, result: str, queue: str, item: nodes.Expr) -> list[nodes.Node]:
        statements = self._statements(f"{queue} = {queue} + []", f"{result} = none")
        added = statements[0].find(nodes.List)
        assert added
        added.items.append(item)
        return statements

    def _statements(self, *assignments: str) -> list[nodes.Node]:
        source = "".join(f"{{% set {assignment} %}}" for assignment in assignments)
        return self._environment.parse(source).body
