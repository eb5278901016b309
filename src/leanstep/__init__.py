"""Fused PyTorch optimizers with a quarter of the state.

The names in ``__all__`` are the public interface. Every submodule is internal.
"""

from leanstep.optimizers.adam import Adam, AdamW

__all__ = ["Adam", "AdamW"]
