"""`leanstep estimate`: say how much memory a transformers model needs for training."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch

import leanstep
from leanstep.cli.errors import UsageError

SUMMARY = "Say how much memory weights, gradients and state will take, from a transformers config alone."

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= dict(zip(("fp32", "bf16", "fp16"), _DTYPES.values(), strict=True))

_MOST_LAYERS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder with config.json, that file, or a hub name")
    parser.add_argument(
        "--dtype", type=str.lower, choices=_DTYPES, help="of the weights (default: the config's, or float32)"
    )


def _outline(name: str, dtype: torch.dtype | None) -> torch.nn.Module:
    """The model on the meta device. Only transformers' own code runs."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if (layers := getattr(config.get_text_config(), "num_hidden_layers", 0) or 0) > _MOST_LAYERS:
        raise ValueError(f"it has {layers:,} layers, and the limit is {_MOST_LAYERS:,}")
    named: Any = getattr(transformers, str((config.architectures or [""])[0]), None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            model = named(config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        print("The config asks for quantized weights. This is a full fine-tune of the model without that.")
    return model.to(dtype or config.dtype or torch.float32)


def run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("reading a config needs transformers. Run: pip install transformers")
    name = arguments.model
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise UsageError(
            f"{name} holds no config.json. Give the folder of a transformers model, or its hub name."
        )
    try:
        model = _outline(name, _DTYPES.get(arguments.dtype))
    except Exception as error:  # transformers and its hub client fail with any type of exception
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it needs the model's own code, which this command never runs"
        raise UsageError(
            f"cannot build a model from {name}: {reason:.400}\n"
            "Check the name and config.json, or build the model yourself and call leanstep.estimate(model)."
        ) from None
    print(f"{type(model).__name__} in {str(model.dtype).removeprefix('torch.')}: {leanstep.estimate(model)}")
