"""bitsandbytes' embeddings, whose optimizer state keeps 32 bits under a `leanstep.bnb` optimizer."""

from typing import Any

import torch
from torch import Tensor, nn

from leanstep.bnb.optim import GlobalOptimManager

__all__ = ["Embedding", "StableEmbedding"]


class Embedding(nn.Embedding):
    """torch's Embedding with Xavier-uniform weights and 32-bit optimizer state."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        if _weight is not None:  # torch would drop device and dtype
            _weight = _weight.to(device=device, dtype=dtype)
        lookup = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *lookup, _weight, _freeze, device, dtype)
        self._add_layers()
        self._request_32_bit_state()

    def _add_layers(self) -> None:
        """Add a subclass's own layers."""

    def _request_32_bit_state(self) -> None:
        GlobalOptimManager.get_instance().register_module_override(self, "weight", {"optim_bits": 32})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._request_32_bit_state()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class StableEmbedding(Embedding):
    """`Embedding`, followed by a layer norm that is computed in float32 or wider."""

    def _add_layers(self) -> None:
        self.norm = nn.LayerNorm(self.embedding_dim, device=self.weight.device)

    def forward(self, input: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        if type(self.norm) is not nn.LayerNorm:  # a user's own norm may need its parameters' dtype
            dtype = next((param.dtype for param in self.norm.parameters()), dtype)
            return self.norm(super().forward(input).to(dtype)).to(self.weight.dtype)
        rows, gain, bias = (x.to(dtype) for x in (super().forward(input), self.norm.weight, self.norm.bias))
        normalized = nn.functional.layer_norm(rows, (self.embedding_dim,), gain, bias, self.norm.eps)
        return normalized.to(self.weight.dtype)
