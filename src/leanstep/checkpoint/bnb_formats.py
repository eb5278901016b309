"""How bitsandbytes names the state and the options of each of its algorithms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_MIX = {"alpha": 0.0, "t_alpha": None, "t_beta3": None}


class BnbFormat(NamedTuple):
    state1: tuple[str, ...]
    """The slots in "state1", stacked if there are two."""
    state2: tuple[str, ...] = ()
    betas: tuple[str, ...] = ()
    """The options that it packs into "betas"."""
    ignored: tuple[str, ...] = ()
    """Options that it would go on without."""
    has_eps: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        return self.state1 + self.state2

    def unpack(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """`group`, with the options in its "betas" under their own names too."""
        betas = group.get("betas")
        return {
            **group,
            **dict(zip(self.betas, betas if isinstance(betas, list | tuple) else (), strict=False)),
        }

    def read_group(
        self, group: Mapping[str, Any], present: Mapping[str, Any], theirs: bool
    ) -> dict[str, Any]:
        """A saved group in the terms of the `present` one. `theirs` says that bitsandbytes saved it."""
        eps_set = isinstance(group.get("eps"), float) and group["eps"] > 0
        if theirs and eps_set and not (self.has_eps or present.get("eps")):
            raise ValueError(
                "eps is set, so it is another algorithm's. Load it into the class that saved it."
            )
        translated = self.unpack(group)
        if self.betas and all(name in translated for name in self.betas):
            translated["betas"] = tuple(translated[name] for name in self.betas)
        doubtful = {"betas", *self.betas}
        if theirs:  # its Adam decouples weight decay too
            translated["decoupled_weight_decay"] = True
            doubtful |= {"eps", "decoupled_weight_decay", *_MIX}
        return {key: value for key, value in translated.items() if key in present or key not in doubtful}

    def write_group(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """One of our groups, unpacked, as bitsandbytes takes it."""
        lacking = [name for name in ("maximize", *self.ignored) if group.get(name)]
        if group["weight_decay"] != 0 and not group.get("decoupled_weight_decay", True):
            lacking.append("decay that is not decoupled")
        if lacking:
            raise ValueError(
                f'bitsandbytes would go on without {lacking[0]}. Turn that off, or export to "torch".'
            )
        betas = [group[name] for name in self.betas] or group.get("betas", (0, 0))
        extras = {"eps": 0.0, **(_MIX if self.state2 else {})}
        return {**extras, **group, "lr": float(group["lr"]), "betas": tuple(map(float, betas))}


ADAM = BnbFormat(("exp_avg",), ("exp_avg_sq",), ignored=("amsgrad",))
ADEMAMIX = BnbFormat(("exp_avg", "exp_avg_slow"), ("exp_avg_sq",))
LION = BnbFormat(("exp_avg",), has_eps=False)
SGD = BnbFormat(("momentum_buffer",), (), ("momentum", "dampening"), ("dampening", "nesterov"), has_eps=False)
RMSPROP = BnbFormat(("square_avg",), (), ("alpha", "momentum"), ("momentum", "centered"))
ADAGRAD = BnbFormat(("sum",), ignored=("lr_decay",))
