"""What the benchmarks share: their options, their heading and their tables."""

import argparse
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from leanstep.cli.contenders import CONTENDERS, Contender
from leanstep.cli.training import best_device


class CompiledAdamW(torch.optim.AdamW):
    """torch's AdamW with its step under torch.compile, which wants the rate as a tensor."""

    def __init__(self, params: Iterable[torch.Tensor], lr: float, **options: Any) -> None:
        super().__init__(params, torch.tensor(lr), **options)
        self.step = torch.compile(self.step)


_AS_IN_TRAINER = {"scale_parameter": False, "relative_step": False}

OPTIMIZERS = {
    **CONTENDERS,
    "leanstep-clip": Contender("leanstep.AdamW", {"max_grad_norm": 1.0}),
    "leanstep-beta-0.99": Contender("leanstep.AdamW", {"betas": (0.99, 0.999)}),
    "leanstep-grad8": Contender("leanstep.AdamW", {"grad_bits": 8}),
    "leanstep-4-grad8": Contender("leanstep.AdamW", {"grad_bits": 8, "state_bits": 4}),
    "leanstep-disk": Contender("leanstep.AdamW", {"offload": "disk", "offload_dir": "."}),
    "leanstep-host": Contender("leanstep.AdamW", {"offload": "host"}),
    "adapter": Contender("leanstep.bnb.optim.AdamW8bit"),
    "adapter-percentile": Contender("leanstep.bnb.optim.AdamW8bit", {"percentile_clipping": 5}),
    "fairseq": Contender("leanstep.FairseqAdam"),
    "fairseq-original": Contender("funasr.optimizers.fairseq_adam.FairseqAdam"),
    "sm3-original": Contender("torch_optimizer.sm3.SM3"),
    "adafactor-torch": Contender("torch.optim.Adafactor"),
    "fairseq-adafactor": Contender("leanstep.FairseqAdafactor", _AS_IN_TRAINER),
    "adafactor-transformers": Contender("transformers.optimization.Adafactor", _AS_IN_TRAINER),
    "came-original": Contender("came_pytorch.CAME"),
    "muon-torch": Contender("torch.optim.Muon"),
    "prodigy-11": Contender("leanstep.Prodigy", {"slice_p": 11}),
    "prodigy-original": Contender("prodigyopt.Prodigy", {"use_bias_correction": True}),
    "prodigy-original-11": Contender("prodigyopt.Prodigy", {"slice_p": 11}),
    "schedule-free": Contender("leanstep.AdamWScheduleFree", {"warmup_steps": 60}),
    "schedule-free-original": Contender("schedulefree.AdamWScheduleFree", {"warmup_steps": 60}),
    "optimi": Contender("optimi.AdamW"),
    "torch-compiled": Contender("common.CompiledAdamW"),
    "leanstep-compensated": Contender("leanstep.AdamW", {"weight_rounding": "compensated"}),
    "leanstep-stochastic": Contender("leanstep.AdamW", {"weight_rounding": "stochastic"}),
    "leanstep-nearest": Contender("leanstep.AdamW", {"weight_rounding": "nearest"}),
}

for name in ("came", "muon", "normuon", "prodigy", "schedule-free"):
    OPTIMIZERS[f"{name}-32"] = OPTIMIZERS[name]._replace(
        options={**OPTIMIZERS[name].options, "state_bits": 32}
    )

EXACT = {}
"""The fp32 form of each optimizer that is not AdamW."""

for rule in ("Lion", "AdEMAMix", "SGD", "RMSprop", "Adagrad", "LAMB", "LARS"):
    name, options = rule.lower(), {"momentum": 0.9} if rule in ("SGD", "LARS") else {}
    options |= {"eps": 1e-8} if rule == "LAMB" else {}
    OPTIMIZERS[name] = Contender(f"leanstep.{rule}", options)
    OPTIMIZERS[f"{name}-32"] = Contender(f"leanstep.{rule}", {**options, "state_bits": 32})
    OPTIMIZERS[f"{name}-bnb"] = Contender(f"bitsandbytes.optim.{rule}8bit", options)
    EXACT[name] = EXACT[f"{name}-bnb"] = f"{name}-32"


def make_parser(description: str | None, optimizers: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default=best_device())
    installed = [name for name in optimizers if OPTIMIZERS[name].installed]
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=installed, metavar="NAME")
    return parser


def print_machine(device: torch.device) -> None:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        model = next(
            (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
        )
        hardware = f"{model}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}, Numba {version('numba')}")


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(columns)
    print_row("---" for _ in columns)
