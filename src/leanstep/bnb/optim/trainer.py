"""The rule of transformers' Trainer that embeddings keep 32-bit state.

Trainer applies it when "bitsandbytes" is in the text of the optimizer's class and the keywords have
optim_bits=8. It then imports bitsandbytes, which need not be installed, so our classes cannot pass for its
classes. An optimizer gets only parameters, without their modules, so we look for Trainer among our callers.
"""

from torch import Tensor, nn

from leanstep._compat.callers import caller_variables
from leanstep._compat.torch_private import warn_unguarded
from leanstep.bnb.optim.manager import GlobalOptimManager


def follow_embedding_rule() -> None:
    """Register the overrides that Trainer would register for bitsandbytes' class of the same name."""
    variables = caller_variables("transformers.trainer", "create_optimizer")
    if variables and not {"optimizer_cls", "optimizer_kwargs"} <= variables.keys():
        warn_unguarded("embeddings may not get the 32-bit state that Trainer gives them with bitsandbytes")
    is_ours = "leanstep.bnb" in str(variables.get("optimizer_cls"))
    if not (is_ours and variables.get("optimizer_kwargs", {}).get("optim_bits") == 8):
        return
    for module in variables.get("opt_model", variables["self"].model).modules():
        if isinstance(module, nn.Embedding) and isinstance(module.weight, Tensor):
            GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})
