"""Check what a user declares beside a rule."""

from collections.abc import Mapping
from typing import Any

from leanstep.rule.hyperparams import Hyperparam, Real

RESERVED = frozenset(
    [
        *("state_bits", "min_quantized_numel", "weight_rounding", "max_grad_norm", "grad_bits", "maximize"),
        *("checkpoint_form", "backend", "offload", "offload_dir", "resident_bytes", "block_wise"),
        *("params", "param_names", "initial_lr", "is_matrix", "is_sparse"),
    ]
)
"""Every optimizer has these options, flags and keys of its groups."""


def _check_hyperparam(name: str, kind: Any) -> None:
    if not isinstance(kind, Hyperparam):
        cure = "Flag" if isinstance(kind, bool) else "NonNegative"
        default = "its default" if isinstance(kind, type) else repr(kind)
        raise TypeError(f"Hyperparameter {name!r} is {kind!r}. Declare it as {cure}({default}).")
    if name == "lr" and (not isinstance(kind, Real) or kind.size or kind.optional or kind.default is None):
        raise ValueError("lr is one number. Declare it as in NonNegative(1e-3), or leave it out.")
    if kind.default is not ...:
        kind.parser()(f"The default of {name}", kind.default)


def check(state: Any, hyperparams: Any, flags: Any, check_options: Any, flattens: Any) -> None:
    """Raise an error that names the cure. The kinds of state are checked when the rule is traced."""
    if not (isinstance(state, Mapping) or callable(state)):
        raise TypeError("state is a dict of kinds. Write it as in state=dict(exp_avg=Momentum()).")
    if not isinstance(hyperparams, Mapping):
        raise TypeError(
            "hyperparams is a dict of kinds. Write it as in hyperparams=dict(eps=NonNegative(1e-8))."
        )
    if not (isinstance(flags, Mapping) and all(map(callable, flags.values()))):
        raise TypeError("flags is a dict of functions. Write it as in flags=dict(is_on=lambda group: True).")
    if not callable(check_options):
        raise TypeError("check is a function of a group's options. Make it raise ValueError for bad ones.")
    if not callable(flattens):
        raise TypeError("flattens is a function of the flags. Write flattens=lambda flags: True.")
    for name in sorted(RESERVED & {*hyperparams, *flags}):
        raise ValueError(f"Every optimizer has {name!r} already. Remove it, or choose another name.")
    for name in sorted(hyperparams.keys() & flags.keys()):
        raise ValueError(f"{name!r} is both a hyperparameter and a flag. Give the flag another name.")
    for name, kind in hyperparams.items():
        _check_hyperparam(name, kind)
