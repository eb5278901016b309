"""The models that the fidelity benchmarks train. All learn the source of Python's standard library."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from leanstep.cli.corpus import Corpus, python_source
from leanstep.cli.gpt import GPT


class Task(NamedTuple):
    model: str | tuple[int, int]
    """A pretrained model's name, or the width and layers of a new byte-level GPT."""
    steps: int
    batch: int
    context: int
    held_out: int
    """Windows of held-out text."""
    lrs: tuple[float, ...]
    """The learning rates to try with fp32 AdamW. The update error is measured at the first."""


TASKS = {
    "gpt-0.9m": Task((128, 4), 1200, 16, 64, 2048, (4e-3, 2e-3, 1e-3)),
    "gpt-3.3m": Task((256, 4), 1200, 16, 64, 2048, (5e-4, 1e-3, 2e-3)),
    "gpt-114m": Task((768, 16), 2000, 16, 256, 1024, (1.5e-4, 3e-4, 6e-4)),
    "distilgpt2": Task("distilbert/distilgpt2", 400, 2, 64, 192, (5e-5, 1e-4, 2e-4, 4e-4)),
    "smollm2": Task("HuggingFaceTB/SmolLM2-135M", 200, 2, 64, 192, (1e-4,)),
}


class Pretrained(nn.Module):
    """A language model from transformers, without dropout, that is called as `GPT` is."""

    def __init__(self, name: str) -> None:
        import transformers

        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.inner(windows[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


class WidenedProducts(TorchDispatchMode):
    """Multiply bf16 matrices in fp32, and round the result.

    bf16 instructions do the same arithmetic. On a CPU without them, torch's own way is tens of times slower.
    """

    def __torch_dispatch__(self, func: Callable, types: tuple, args: tuple = (), kwargs: Any = None) -> Any:
        is_product = func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_product and args[0].dtype == torch.bfloat16:
            return func(*(x.float() for x in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


@functools.cache
def _corpus(tokenizer: str | None, device: torch.device) -> Corpus:
    if tokenizer is None:
        return Corpus(python_source(), device)
    import transformers

    encode = transformers.AutoTokenizer.from_pretrained(tokenizer).encode
    return Corpus(encode(python_source().decode(), verbose=False), device)


class Training:
    """A model and its data. The seed sets the order of the data, and the weights of a new model."""

    def __init__(self, task: Task, seed: int, device: torch.device, autocast: bool) -> None:
        torch.manual_seed(seed)
        name = task.model if isinstance(task.model, str) else None
        self.model = (Pretrained(name) if name else GPT(*task.model, task.context)).to(device)
        self._task = task
        self._text = _corpus(name, device)
        self._autocast = torch.autocast(device.type, torch.bfloat16, autocast)
        is_slow = autocast and device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._products = WidenedProducts if is_slow else contextlib.nullcontext
        self._seed = seed

    def losses(self) -> Iterator[Tensor]:
        """Each step's loss. When it is given, the model has that step's gradients, clipped at 1."""
        batches = self._text.batches(self._task.batch, self._task.context, self._seed)
        for _ in range(self._task.steps):
            self.model.zero_grad()
            with self._products():
                with self._autocast:
                    loss = self.model(next(batches))
                loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            yield loss.detach()

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """In fp32, whatever the training used."""
        windows = self._text.held_out(self._task.held_out, self._task.context)
        return torch.stack([self.model(part) for part in windows.split(16)]).mean().item()
