"""Changes to the trees of templates that could not write tool calls as they are."""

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
    return tree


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
