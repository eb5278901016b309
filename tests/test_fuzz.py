"""Damage checkpoints of every kind at random. Each must load whole, or be refused with nothing changed."""

import copy
import math
import random

import pytest
import torch
from catalog import ENTRIES
from helpers import make_params, oracle, params_of, start_of, train, unchanged

import leanstep
import leanstep.bnb as bnb

JUNK = [
    None,
    "x",
    "4",
    -1,
    0,
    4,
    0.5,
    True,
    2**70,
    10**400,
    math.nan,
    math.inf,
    1j,
    b"x",
    [],
    [0],
    (0.5, 2),
    {},
]
JUNK += [{"a": 1}, torch.ones(3), torch.ones(()), torch.ones(0), torch.ones(2, 2).to_sparse()]
JUNK += [torch.ones((), device="meta"), torch.tensor(True), torch.tensor(1j)]
DTYPES = [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn]
SHAPES = [(9, 31), (5,)]


def scramble(tensor, chooser):
    raw = tensor.clone().view(-1).view(torch.uint8)
    for _ in range(3):
        raw[chooser.randrange(len(raw))] = chooser.choice([0, 127, 128, 255, chooser.randrange(256)])
    return raw.view(tensor.dtype).view(tensor.shape)


def damage(saved, chooser):
    node, key = (root := {"saved": copy.deepcopy(saved)}), "saved"
    while isinstance(node[key], dict | list) and chooser.random() < 0.95:
        node = node[key]
        key = chooser.choice(list(node) if isinstance(node, dict) else range(len(node)))
    value, way = node[key], chooser.random()
    if isinstance(value, torch.Tensor) and way < 0.7:
        changes = [value.to(chooser.choice(DTYPES)), value.flatten()[1:], value[None], value.to("meta")]
        node[key] = chooser.choice([*changes, value.to_sparse(), *[scramble(value, chooser)] * 4])
    elif way > 0.9 and node is not root:
        del node[key]
    else:
        node[key] = copy.deepcopy(chooser.choice(JUNK))
    return root["saved"]


def ours(name, **options):
    def build():
        params = make_params(SHAPES, torch.bfloat16)
        return ENTRIES[name].build(params, min_quantized_numel=9, backend="torch", **options)

    return train(build(), 2).state_dict(), build


def torchs(name):
    saved = train(ENTRIES[name].build_reference(make_params(SHAPES)), 2).state_dict()
    return saved, lambda: ENTRIES[name].build(make_params(SHAPES), min_quantized_numel=9, backend="torch")


def recorded(file, name, cls, **options):
    case = oracle(file)["cases"][name]
    return case["state_dict"], lambda: cls(start_of(case), backend="torch", **options)


SOURCES = {
    "packed": lambda: ours("AdamW"),
    "4-bit, compensated": lambda: ours("AdamW 4-bit", weight_rounding="compensated"),
    "decoded": lambda: ours("RMSprop centered", checkpoint_form="decoded", weight_rounding="compensated"),
    "minifloat": lambda: ours("LARS"),
    "torch's AdamW": lambda: torchs("AdamW"),
    "torch's SGD": lambda: torchs("SGD"),
    "torch's RMSprop": lambda: torchs("RMSprop centered"),
    "bitsandbytes' Adam": lambda: recorded("bnb_family", "Adam_bits8", bnb.optim.Adam8bit),
    "bitsandbytes' AdEMAMix": lambda: recorded("bnb_family", "AdEMAMix8bit_scheduled", leanstep.AdEMAMix),
    "bitsandbytes' SGD": lambda: recorded("bnb_family", "SGD8bit", bnb.optim.SGD8bit, lr=0.1),
    "bitsandbytes' RMSprop": lambda: recorded("bnb_family", "RMSprop8bit", leanstep.RMSprop),
    "SM3": lambda: recorded("sm3_dense", next(reversed(oracle("sm3_dense")["cases"])), leanstep.SM3),
    "fairseq": lambda: recorded(
        "fairseq_adam", next(iter(oracle("fairseq_adam")["cases"])), leanstep.FairseqAdam
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", SOURCES)
def test_any_damage_loads_whole_or_is_refused(source, trials=150, seed=0):
    (good, build), chooser, refused = SOURCES[source](), random.Random(seed), 0
    optimizer = train(build(), 1)
    for _ in range(trials):
        saved = damage(good, chooser)
        try:
            with unchanged(optimizer, only_on=ValueError):
                optimizer.load_state_dict(saved)
        except ValueError as error:
            assert "Nothing was changed" in str(error)
            refused += 1
            continue
        train(optimizer, 1).load_state_dict(optimizer.state_dict())
        assert all(param.isfinite().all() for param in params_of(optimizer))
        optimizer = train(build(), 1)
    assert 0.4 * trials < refused < trials
