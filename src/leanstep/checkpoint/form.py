"""What a saved group says of its state, as in "packed adam exp_avg=bfloat16,float32 exp_avg_sq=window4".

Formats 1 to 3 have at most the first word. It is all one value, since a distributed checkpoint must hold
every key that the optimizer's state dict has: with a new key, no older one would load.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from leanstep.checkpoint import CODE_KEY, FORM_KEY, FORMAT_KEY
from leanstep.codecs import registry
from leanstep.state.layout import Layout


class Form(NamedTuple):
    kind: str | None
    """ "packed" or "decoded", or None if another library saved it."""
    rule: str
    codecs: dict[str, list[str]]
    """For each slot, the codecs that some parameter has it in."""


def describe(kind: str, rule: str, layouts: Iterable[Layout]) -> str:
    codecs: dict[str, set[str]] = {}
    for slot in (slot for layout in set(layouts) for slot in layout):
        codecs.setdefault(slot.name, set()).add(slot.codec.name)
    return _spell(kind, rule, codecs)


def merge(forms: Sequence[Form]) -> str:
    """The description of a group whose parameters were saved in several parts."""
    codecs: dict[str, set[str]] = {}
    for name, used in (item for form in forms for item in form.codecs.items()):
        codecs.setdefault(name, set()).update(used)
    return _spell(str(forms[0].kind), forms[0].rule, codecs)


def _spell(kind: str, rule: str, codecs: Mapping[str, set[str]]) -> str:
    return " ".join([kind, rule, *(f"{name}={','.join(sorted(codecs[name]))}" for name in sorted(codecs))])


def read_form(group: Mapping[str, Any]) -> Form:
    if FORMAT_KEY not in group:
        return Form(None, "", {})
    text = group.get(FORM_KEY, "packed")
    kind, rule, *slots = f"{text} ".split(" ") if isinstance(text, str) else ("", "")
    if kind not in ("packed", "decoded") or not all("=" in slot for slot in slots[:-1]):
        raise ValueError(
            f"The checkpoint has the unknown form {text!r:.60}. Load one that leanstep saved. "
            "Nothing was changed."
        )
    codecs = {
        name: [registry.EXTENDED_BY.get(codec, codec) for codec in names.split(",")]
        for name, _, names in (slot.partition("=") for slot in slots[:-1])
    }
    code = group.get(CODE_KEY, registry.DEFAULT_FOUR_BIT)
    unknown = [
        f"codec {name!r:.60}" for names in codecs.values() for name in names if name not in registry.names()
    ]
    if not (isinstance(code, str) and code in registry.FOUR_BIT):
        unknown.append(f"4-bit code {code!r:.60}")
    if unknown and kind == "packed":  # decoded state loads whatever it came from
        raise ValueError(
            f"The checkpoint has the {unknown[0]}, which this release does not know. Upgrade leanstep. "
            "Nothing was changed."
        )
    return Form(kind, rule, codecs)
