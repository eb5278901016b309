"""A plugin for axolotl. In its YAML: `plugins: [leanstep.integrations.axolotl.LeanstepPlugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, Field, model_validator

from leanstep.integrations.choice import check_choice, find_class
from leanstep.integrations.options import clean_options, refuse_trainers_own
from leanstep.integrations.training_arguments import Recipe, checked_recipe_for

__all__ = ["LeanstepPlugin"]


class LeanstepKeys(BaseModel):
    """The plugin's keys. axolotl mixes this class into its own schema."""

    leanstep_optimizer: str | None = Field(
        default=None, description="A class of leanstep. The default is the equivalent of `optimizer`."
    )
    leanstep_options: dict[str, Any] | None = Field(
        default=None, description="Keyword arguments of that class, such as `state_bits: 4`."
    )

    @model_validator(mode="after")
    def check_leanstep_keys(self) -> "LeanstepKeys":
        options = clean_options((self.leanstep_options or {}).items())
        refuse_trainers_own(options)
        try:
            check_choice(self.leanstep_optimizer, options)
        except TypeError as error:  # pydantic reports only a ValueError as a fault of the input
            raise ValueError(str(error)) from None
        return self


class LeanstepPlugin(BasePlugin):
    """Trains with `leanstep_optimizer` or our equivalent of `optimizer`, and with `leanstep_options`."""

    def get_input_args(self) -> str:
        return f"{__name__}.{LeanstepKeys.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """Choose the optimizer. axolotl never calls a plugin's `create_optimizer`."""
        if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
            name = getattr(cfg.optimizer, "value", cfg.optimizer)
            raise ValueError(
                f"With `optimizer: {name}`, axolotl or another plugin builds an optimizer of its own. Set "
                "`optimizer: adamw_torch`, or remove LeanstepPlugin."
            )
        cls = None if cfg.leanstep_optimizer is None else find_class(cfg.leanstep_optimizer)
        options = clean_options((cfg.leanstep_options or {}).items())

        def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Recipe:
            return checked_recipe_for(args, cls, options, model)

        # Given optimizer_cls_and_kwargs, axolotl would form other groups: embeddings would lose their weight
        # decay, and checkpoints from before the plugin would not load.
        trainer.get_optimizer_cls_and_kwargs = get_optimizer_cls_and_kwargs
