"""The rule of transformers' Trainer that embeddings keep 32-bit state.

Trainer applies it when "bitsandbytes" is in the text of the optimizer's class and the keywords have
optim_bits=8. It then imports bitsandbytes, which need not be installed, so our classes cannot pass for its
classes. An optimizer gets only parameters, without their modules, so we look for Trainer among our callers.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from leanstep._compat.callers import frames_in
from leanstep.bnb.optim.manager import GlobalOptimManager


def _variables_of_trainer() -> Mapping[str, Any]:
    """The local variables of Trainer.create_optimizer, if that is building this optimizer."""
    frames = frames_in("transformers.trainer")
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == "create_optimizer"), {})


def follow_embedding_rule() -> None:
    """Register the overrides that Trainer would register for bitsandbytes' class of the same name."""
    variables = _variables_of_trainer()
    is_ours = "leanstep.bnb" in str(variables.get("optimizer_cls"))
    if not (is_ours and variables.get("optimizer_kwargs", {}).get("optim_bits") == 8):
        return
    for module in variables.get("opt_model", variables["self"].model).modules():
        if isinstance(module, nn.Embedding) and isinstance(module.weight, Tensor):
            GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})
