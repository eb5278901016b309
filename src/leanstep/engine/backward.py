"""Step parameters as their gradients arrive, and refuse the loops in which that would be silently wrong."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._compat import torch_private
from leanstep.engine import guards
from leanstep.engine.guards import refusal
from leanstep.rule.wrappers import CLIP_EPS
from leanstep.state import sharding
from leanstep.state.config import GroupConfig

BUCKET_BYTES = 32 << 20

Update = Callable[[Sequence[Tensor], int], None]
"""Steps a bucket (parameters whose gradients have arrived), given its number in the step, counted from 1."""


def why_not_alone(config: GroupConfig) -> str | None:
    """Why such a parameter cannot step before the others have their gradients, and the cure."""
    if dict(config.flags)["max_grad_norm"]:
        return "cannot follow max_grad_norm, which needs every gradient at once. Set that to None"
    if any(config.rule.trace(config.flags, is_matrix, False).totals for is_matrix in (False, True)):
        return f"cannot run {config.rule.name}, which needs every gradient at once. Use another optimizer"
    return None


def check(params: Sequence[Tensor], configs: Iterable[GroupConfig]) -> None:
    """Refuse what needs all the gradients, or all the ranks' gradients, before any step.

    FSDP2 calls a parameter's hooks after it has averaged the gradient, and DDP before.
    """
    for problem in filter(None, map(why_not_alone, configs)):
        raise refusal(problem)
    whole = [param for param in params if param.requires_grad and not sharding.is_sharded(param)]
    if (whole and sharding.count_ranks() > 1) or any(map(sharding.is_flat_shard, whole)):
        raise refusal(
            "would step before DDP or FSDP1 has averaged the ranks' gradients. Shard every parameter with "
            "fully_shard"
        )


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class BackwardHandle:
    """What `step_in_backward` returns. As a context manager, it calls `remove` on exit."""

    def __init__(
        self, params: Sequence[Tensor], bucket_bytes: int, max_norm: float | None, begin: Callable[[], Update]
    ) -> None:
        """`begin()` returns the update for the optimizer's current options."""
        if any(map(guards.is_owned, params)):
            raise refusal("is already on for these parameters. Call it once")
        self._bucket_bytes = bucket_bytes
        self._max_norm = max_norm
        self._begin = begin
        self._pass: int | None = None
        """The backward pass that `_update` was made for."""
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._hooks: dict[Tensor, tuple[RemovableHandle, RemovableHandle]] = {}
        self._streams: dict[torch.device, Any] = {}
        """For each GPU, the stream on which the bucket's gradients arrived."""
        self._accumulating = False
        self._start_round()
        self.active = True
        self._watch(params)
        guards.add(self)

    def _start_round(self) -> None:
        """A round lasts from one call of step() to the next."""
        self._bucket: dict[Tensor, None] = {}
        self._bytes = 0
        self._buckets = 0
        self._stepped: set[Tensor] = set()
        self._repeated = False

    def __enter__(self) -> BackwardHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Go back to ordinary steps."""
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()
        self._hooks = {}
        self._start_round()
        self.active = False
        guards.remove(self)

    def _owns(self, param: Tensor) -> bool:
        return param in self._hooks

    def _has_freed_gradients(self) -> bool:
        return bool(self._stepped)

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in this context only add to the gradients. Run a step's last one outside it."""
        before = self._accumulating
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = before

    def _watch(self, params: Sequence[Tensor]) -> None:
        """Add hooks that keep this handle and its optimizer alive exactly as long as the model.

        The garbage collector cannot see into post-accumulate hooks, so only the ordinary hook holds `self`.
        """
        reference = weakref.WeakMethod(self._arrive)

        def arrive(param: Tensor) -> None:
            if method := reference():
                method(param)

        @torch_private.unserializable_hook
        def keep_alive(grad: Tensor, handle: BackwardHandle = self) -> None:
            return None

        for param in params:
            if param not in self._hooks and param.requires_grad and not guards.is_owned(param):
                self._hooks[param] = (
                    param.register_post_accumulate_grad_hook(arrive),
                    param.register_hook(keep_alive),
                )

    def _arrive(self, param: Tensor) -> None:
        if self._accumulating or param.grad is None:
            return
        with self._lock:
            if self._pass != (current := torch_private.current_backward_pass()):
                self._update = self._begin()
                self._pass = current
                guards.install()
                torch_private.call_after_backward(self._flush_rest)
            # Each hook runs on its layer's stream, and autograd joins the streams only at the end.
            if (stream := _current_stream(param.device)) is not None:
                if self._streams.get(param.device, stream) != stream:
                    self._flush()
                self._streams[param.device] = stream
            if self._bucket and self._bytes >= self._bucket_bytes:  # a full bucket waited for a hook
                self._flush()
            self._bucket[param] = None
            self._bytes += param.numel() * param.grad.element_size()
            # A hook that runs after ours may still clip or read this gradient.
            if self._bytes >= self._bucket_bytes and torch_private.is_last_hook(self._hooks[param][0]):
                self._flush()

    def _flush_rest(self) -> None:
        with self._lock:
            self._flush()
            self._streams = {}

    def _flush(self) -> None:
        """Step the bucket on the streams that own its gradients. The current streams wait for that."""
        with ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            self._step_bucket()
        for device, stream in self._streams.items():
            if (current := _current_stream(device)) != stream:
                current.wait_stream(stream)

    def _step_bucket(self) -> None:
        params = [param for param in self._bucket if param.grad is not None]
        self._bucket = {}
        self._bytes = 0
        if not params:
            return
        if not self._stepped.isdisjoint(params):  # a loop without step() has begun its next round
            self._start_round()
            self._repeated = True
        self._buckets += 1
        self._clip(params)
        self._update(params, self._buckets)
        self._stepped.update(params)
        for param in params:
            param.grad = None

    @torch.no_grad()
    def _clip(self, params: Sequence[Tensor]) -> None:
        """As clip_grad_norm_ does with each one alone."""
        for grad in (param.grad for param in params if self._max_norm and param.grad is not None):
            norm = torch.linalg.vector_norm(grad.coalesce().values() if grad.is_sparse else grad)
            grad.mul_((self._max_norm / (norm + CLIP_EPS)).clamp(max=1.0))

    def _end_round(self, params: Sequence[Tensor]) -> None:
        """Handle the training loop's call of step(): update only the parameters that backward has not."""
        rest = [param for param in params if param.grad is not None]
        repeated = self._repeated or not self._stepped.isdisjoint(rest)
        self._start_round()
        if repeated:
            raise refusal(
                "got gradients for a parameter after it had stepped it, and before step(). Run all but the "
                "last backward pass of a step under handle.accumulate(), without DDP or reentrant checkpoints"
            )
        self._watch(params)
        if rest:
            self._clip(rest)
            self._begin()(rest, 0)
        for param in rest:
            param.grad = None
