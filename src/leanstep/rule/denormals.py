"""Keep second moments below the smallest normal float32, where eps is too small to hide them.

Every codec stores a denormal as zero, since denormals are slow on many CPUs. Without an eps, the next step
would then divide by one gradient alone. So such a slot is stored with TINY added. In float32 that is exact,
and from about 10⁻³⁰ up it changes nothing.
"""

import dataclasses
import functools

from leanstep.rule import graph, ops
from leanstep.rule.graph import Extent, Node
from leanstep.rule.kinds import Square
from leanstep.rule.ops import Value
from leanstep.rule.tracing import Trace

TINY = 2.0**-126


def keep_denormals(trace: Trace, is_quantized: bool) -> Trace:
    squares = {name for name, kind in trace.kinds if isinstance(kind, Square)}
    floor = 2.0**-8 if is_quantized else 0.0  # rounding can give TINY itself, which must not read as zero

    @functools.cache
    def rewritten(old: Node) -> Node:
        if old.op == "state" and old.detail in squares:
            return ops.maximum(Value(old) - TINY, Value(old) * floor).node
        op = "exact_sqrt" if (old.op, old.extent) == ("sqrt", Extent.ELEMENT) else old.op
        return graph.node(op, tuple(map(rewritten, old.args)), old.extent, old.detail, old.non_negative)

    def stored(name: str, new: Value) -> Node:
        return (ops.where(new > 0, new + TINY, new) if name in squares else new).node

    state = tuple((name, stored(name, Value(rewritten(new)))) for name, new in trace.state)
    totals = tuple(map(rewritten, trace.totals))
    return dataclasses.replace(trace, param=rewritten(trace.param), state=state, totals=totals)
