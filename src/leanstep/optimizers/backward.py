"""Step parameters as their gradients arrive, and refuse the loops in which that would be silently wrong."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.utils.weak import WeakIdKeyDictionary

from leanstep import sharding

Update = Callable[[Sequence[Tensor], int], None]
"""Steps a bucket, given its number. The buckets of each step are numbered from 1."""

_hooked = WeakIdKeyDictionary()
"""The parameters that some optimizer steps in backward."""

_CLIP = "_clip_grads_with_norm_"
_clip_with_norm: Any = getattr(clip_grad, _CLIP, None)  # a later torch that lacks it must still import


def refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward() {problem}, or call remove() on its handle and step as usual.")


def _guarded_clip(parameters: Any, *arguments: Any, **keywords: Any) -> Any:
    """Replaces the last part of torch's clip_grad_norm_, which would find no gradients and say nothing."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if any(param in _hooked for param in params):
        raise refusal("has used and freed the gradients before clip_grad_norm_ can see them. Do not clip")
    return _clip_with_norm(params, *arguments, **keywords)


def check(params: Sequence[Tensor], max_norm: float | None) -> None:
    """Refuse what needs all the gradients, or all the ranks' gradients, before any step."""
    if max_norm is not None:
        raise refusal("cannot follow max_grad_norm, which needs every gradient at once. Set that to None")
    ranks = torch.distributed.get_world_size() if _distributed() else 1
    if ranks > 1 or any(sharding.is_sharded(param) or sharding.is_flat_shard(param) for param in params):
        raise refusal("would step before DDP or FSDP has averaged the ranks' gradients. Train in one process")


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class BackwardHandle:
    """What `step_in_backward` returns. As a context manager, it calls `remove` on exit."""

    def __init__(self, params: Sequence[Tensor], bucket_bytes: int, begin: Callable[[], Update]) -> None:
        """`begin()` gives the update for the options as they stand."""
        if any(param in _hooked for param in params):
            raise refusal("is already on for these parameters. Call it once")
        self._bucket_bytes, self._begin = bucket_bytes, begin
        self._pass: int | None = None
        """The backward pass that `_update` was made for."""
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._hooks: dict[Tensor, Any] = {}
        self._bucket: dict[Tensor, None] = {}
        self._streams: dict[torch.device, Any] = {}
        """For each GPU, the stream on which the bucket's gradients arrived."""
        self._stepped: set[Tensor] = set()
        self._bytes = self._buckets = 0
        self._accumulating = self._repeated = False
        self.active = True
        self._watch(params)
        setattr(clip_grad, _CLIP, _guarded_clip)

    def __enter__(self) -> BackwardHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Go back to ordinary steps."""
        for param, hook in self._hooks.items():
            hook.remove()
            del _hooked[param]
        self._hooks, self._bucket, self._stepped, self.active = {}, {}, set(), False
        if not _hooked:
            setattr(clip_grad, _CLIP, _clip_with_norm)

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in this context only add to the gradients. Run a step's last one outside it."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def _watch(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if param.requires_grad and param not in self._hooks and param not in _hooked:
                self._hooks[param] = param.register_post_accumulate_grad_hook(self._arrive)
                _hooked[param] = None

    def _arrive(self, param: Tensor) -> None:
        if self._accumulating or param.grad is None:
            return
        with self._lock:
            if self._pass != (current := torch._C._current_graph_task_id()):
                self._pass, self._update = current, self._begin()
                torch.autograd.Variable._execution_engine.queue_callback(self._flush_rest)
            # Each hook runs on its layer's stream, and autograd joins the streams only at the end.
            if (stream := _current_stream(param.device)) is not None:
                if self._streams.get(param.device, stream) != stream:
                    self._flush()
                self._streams[param.device] = stream
            self._bucket[param] = None
            self._bytes += param.numel() * param.grad.element_size()
            if self._bytes >= self._bucket_bytes:
                self._flush()

    def _flush_rest(self) -> None:
        with self._lock:
            self._flush()
            self._streams = {}

    def _flush(self) -> None:
        """Step the bucket on the streams that own its gradients. What follows on any other stream waits."""
        with ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            self._step_bucket()
        for device, stream in self._streams.items():
            if (current := _current_stream(device)) != stream:
                current.wait_stream(stream)

    def _step_bucket(self) -> None:
        params = [param for param in self._bucket if param.grad is not None]
        self._bucket, self._bytes = {}, 0
        if not params:
            return
        if not self._stepped.isdisjoint(params):  # a loop without step() has begun its next round
            self._repeated, self._stepped, self._buckets = True, set(), 0
        self._buckets += 1
        self._update(params, self._buckets)
        self._stepped.update(params)
        for param in params:
            param.grad = None

    def _end_round(self, params: Sequence[Tensor]) -> None:
        """The loop's own step(). It updates only the parameters that backward has not."""
        stepped, repeated = self._stepped, self._repeated
        self._stepped, self._repeated, self._buckets, self._bucket, self._bytes = set(), False, 0, {}, 0
        rest = [param for param in params if param.grad is not None]
        if repeated or not stepped.isdisjoint(rest):
            raise refusal(
                "got gradients for a parameter after it had stepped it, and before step(). Run all but the "
                "last backward pass of a step under handle.accumulate(), without DDP or reentrant checkpoints"
            )
        self._watch(params)
        if rest:
            self._begin()(rest, 0)
        for param in rest:
            param.grad = None
