"""The parameter shapes that the benchmarks step. On the CPU they are smaller."""

import torch

Shapes = list[tuple[int, ...]]


def _projections(width: int, hidden: int, keys: int) -> Shapes:
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def llama(width: int, hidden: int, keys: int, layers: int, vocabulary: int) -> Shapes:
    layer = [*_projections(width, hidden, keys), (width,), (width,)]
    return [(vocabulary, width), *layer * layers, (width,)]


def gpt2(width: int, layers: int, vocabulary: int) -> Shapes:
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(vocabulary, width), (1024, width), *(norm + attention + norm + mlp) * layers, *norm]


def lora(width: int, hidden: int, keys: int) -> Shapes:
    """Rank-16 adapters on 32 layers: 448 tensors."""
    pairs = [[(16, inputs), (outputs, 16)] for outputs, inputs in _projections(width, hidden, keys)]
    return [shape for pair in pairs * 32 for shape in pair]


def workloads(device: torch.device) -> dict[str, tuple[Shapes, torch.dtype]]:
    if device.type == "cpu":
        shapes = llama(512, 2048, 128, 8, 32000), gpt2(384, 12, 50257), lora(1024, 3584, 256)
    else:
        shapes = llama(2048, 8192, 512, 16, 128256), gpt2(768, 12, 50257), lora(4096, 14336, 1024)
    return {
        "llama-bf16": (shapes[0], torch.bfloat16),
        "llama-fp32": (shapes[0], torch.float32),
        "llama-fp16": (shapes[0], torch.float16),
        "gpt2": (shapes[1], torch.float32),
        "lora": (shapes[2], torch.float32),
    }


def parameters(workload: str, device: torch.device) -> list[torch.nn.Parameter]:
    """The workload's weights, with gradients."""
    shapes, dtype = workloads(device)[workload]
    torch.manual_seed(0)
    params = [
        torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device).normal_(std=0.02))
        for shape in shapes
    ]
    for param in params:
        param.grad = torch.empty_like(param).normal_(std=1e-3)
    return params
