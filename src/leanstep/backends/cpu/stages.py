"""Cut a pass between its square root and its division, so that each has a loop of its own.

A CPU looks only some hundred instructions ahead. That is too little to keep it busy while one slow
operation waits for another.
"""

from collections.abc import Iterable
from typing import NamedTuple

from leanstep.rule.graph import CONDITIONS, Graph, Node, walk

_SLOW = {"sqrt", "exact_sqrt", "div", "div_positive"}


class Stages(NamedTuple):
    first: Graph
    """From the pass's inputs to the floats that are carried over."""
    second: Graph
    """From the inputs other than the state, and then those values, to the pass's results."""


def cut(graph: Graph, states: int) -> Stages | None:
    """Of a graph whose inputs have so many tensors of state. None if no slow operation waits for another."""
    inputs = graph.input_nodes
    nodes = [x for x in walk(graph.output_nodes, inputs.__contains__) if x not in inputs]

    def computed_from(sources: Iterable[Node]) -> set[Node]:
        given = set(sources)
        found: set[Node] = set()
        for x in nodes:
            if any(arg in given or arg in found for arg in x.args):
                found.add(x)
        return found

    slow = {x for x in nodes if x.op in _SLOW}
    late = computed_from(slow)
    if slow.isdisjoint(late):
        return None
    state = inputs[2 : 2 + states]
    early = {x for x in (*state, *slow, *computed_from(state)) if x.op not in CONDITIONS} - late
    needed = walk(graph.output_nodes, lambda x: x in early or x in inputs)
    carried = [x for x in needed if x in early]
    shared = [x for x in inputs if x not in state]
    return Stages(Graph(inputs, carried), Graph([*shared, *carried], graph.output_nodes))
