"""Scenarios that run on real gloo processes. Usage: ranks.py SUITE WORLD_SIZE RANK FOLDER

Each rank prints, as JSON, every scenario's traceback, or null if it passed.
"""

import contextlib
import datetime
import functools
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import example_rules
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from catalog import ENTRIES
from helpers import assert_identical, give_grads, make_params, params_of, through_file, travel_error
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import leanstep
import leanstep.bnb as bnb

SHAPES = [(131, 128), (5003,), (1001, 7), (1, 4096), (6, 1024), (20, 16, 3, 5), (50, 1001), (3,)]
OPTIMIZERS = {
    **{
        name: functools.partial(x.cls, **x.options, **x.ours)
        for name, x in ENTRIES.items()
        if name != "SparseAdam"
    },
    "amsgrad": functools.partial(leanstep.Adam, lr=0.01, amsgrad=True),
    "FairseqAdam": functools.partial(leanstep.FairseqAdam, lr=0.01),
    "AnalysisAdam": functools.partial(leanstep.AnalysisAdam, lr=0.01),
    "SM3": leanstep.SM3,
    "SM3 with momentum": functools.partial(leanstep.SM3, momentum=0.9, state_bits=8),
    "clipped": functools.partial(bnb.optim.AdamW8bit, lr=0.01, percentile_clipping=5),
}
LOOSER = {"AdamW 4-bit": 0.35, "Lion": 0.2}
"""Other shards give other 4-bit roundings, and any rounding flips some of Lion's signs."""
SUITES = {"two": {}, "three": {}, "four": {}}
FOLDER = Path(sys.argv[-1])


def scenario(*suites, each=(None,)):
    def register(function):
        for suite in suites:
            for name in each:
                label = f"{function.__name__}[{name}]" if name else function.__name__
                SUITES[suite][label] = functools.partial(function, name) if name else function
        return function

    return register


@functools.cache
def mesh():
    size = dist.get_world_size()
    return (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        if size == 4
        else init_device_mesh("cpu", (size,))
    )


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach().clone()


def wholes(optimizer):
    return [whole(param) for param in params_of(optimizer)]


def bag(sharded=True, dtype=torch.float32, weights=None):
    """Uneven and empty shards, some across the columns, and on a 2-D mesh some replicated."""
    params = [nn.Parameter(x.clone()) for x in weights] if weights else make_params(SHAPES, dtype)
    for k, param in enumerate(params if sharded else ()):
        last = Shard(1) if param.shape == (50, 1001) else Shard(0)
        first = [Replicate() if k % 2 else Shard(param.dim() - 1)] * (mesh().ndim - 1)
        params[k] = nn.Parameter(
            distribute_tensor(param.detach(), mesh(), [*first, last], src_data_rank=None)
        )
    return nn.ParameterList(params)


def advance(optimizer, steps, first=0):
    """Every layout gets the same whole gradients."""
    for step in range(first, first + steps):
        plain = [torch.empty(param.shape, dtype=param.dtype) for param in params_of(optimizer)]
        give_grads(plain, step, scale=1 + step % 3)
        for param, source in zip(params_of(optimizer), plain, strict=True):
            sharded = isinstance(param, DTensor)
            param.grad = (
                distribute_tensor(source.grad, param.device_mesh, param.placements, src_data_rank=None)
                if sharded
                else source.grad
            )
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def save(model, optimizer, name, **options):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=StateDictOptions(**options))}
    dcp.async_save(state, checkpoint_id=FOLDER / name).result()


def load(model, optimizer, name, planner=None, **options):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=StateDictOptions(**options))}
    dcp.load(state, checkpoint_id=FOLDER / name, planner=planner)
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=StateDictOptions(**options))
    return optimizer


@scenario("two", each=OPTIMIZERS)
@scenario("four", each=["AdamW", "LAMB", "SM3", "SM3 with momentum", "clipped"])
def shards_match_one_process_and_resume_exactly(name):
    build = OPTIMIZERS[name]
    single, model = advance(build(bag(False).parameters()), 3), bag()
    ours = advance(build(model.parameters()), 3)
    middle = wholes(ours)
    assert travel_error(middle, wholes(single), make_params(SHAPES)) < LOOSER.get(name, 0.03)
    if name in ("SM3", "FairseqAdam"):
        assert_identical(middle, wholes(single))
        assert_identical(
            *([whole(x) for p in params_of(o) for x in o.moments(p).values()] for o in (ours, single))
        )
    assert ours.memory()["backend"] == "numba"
    for a, b in zip(params_of(ours), params_of(single), strict=True):
        assert {k: x.dtype for k, x in ours.state[a].items()} == {
            k: x.dtype for k, x in single.state[b].items()
        }
        assert ours.state[a]["step"] == 3

    label = f"{name}-{dist.get_world_size()}"
    save(model, ours, label), save(model, ours, f"{label}-flat", flatten_optimizer_state_dict=True)
    full = get_optimizer_state_dict(model, ours, options=StateDictOptions(full_state_dict=True))
    full = through_file(full)
    for state in full["state"].values():  # torch 2.11 scrambles strided tensors in its broadcast, AdamW's too
        state.update({key: value.contiguous() for key, value in state.items()})
    expected = wholes(advance(ours, 3, 3))
    if dist.get_rank() == 0:
        torch.save((middle, expected), FOLDER / f"{label}.pt")
    for restore in (
        lambda m, o: load(m, o, label),
        lambda m, o: load(m, o, f"{label}-flat", flatten_optimizer_state_dict=True),
        lambda m, o: set_optimizer_state_dict(
            m,
            o,
            full if dist.get_rank() == 0 else {},
            options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
        ),
    ):
        resumed = build((twin := bag(weights=middle)).parameters())
        restore(twin, resumed)
        assert_identical(wholes(advance(resumed, 3, 3)), expected)


@scenario("three", each=OPTIMIZERS)
def a_checkpoint_of_two_ranks_resumes_on_three_and_unsharded(name):
    middle, expected = torch.load(FOLDER / f"{name}-2.pt")
    for sharded in (True, False):
        model = bag(sharded, weights=middle)
        resumed = load(model, OPTIMIZERS[name](model.parameters(), checkpoint_form="decoded"), f"{name}-2")
        error = travel_error(wholes(advance(resumed, 3, 3)), expected, middle)
        assert error == 0 if name in ("SM3", "FairseqAdam") else error < LOOSER.get(name, 0.05)


@scenario("two")
def a_checkpoint_of_torchs_adamw_loads_and_an_export_goes_back():
    theirs = advance(torch.optim.AdamW((model := bag()).parameters(), lr=0.01), 3)
    middle = wholes(theirs)
    save(model, theirs, "torch")
    ours = leanstep.AdamW((twin := bag(weights=middle)).parameters())
    load(twin, ours, "torch", dcp.DefaultLoadPlanner(allow_partial_load=True))
    back = torch.optim.AdamW(bag(weights=middle).parameters())
    back.load_state_dict(ours.export_state_dict("torch"))
    expected = wholes(advance(theirs, 3, 3))
    for optimizer in (ours, back):
        assert travel_error(wholes(advance(optimizer, 3, 3)), expected, middle) < 0.05


@scenario("two")
def bfloat16_shards_on_disk_equal_resident_ones():
    resident = advance(leanstep.AdamW(bag(dtype=torch.bfloat16).parameters()), 6)
    away = advance(
        leanstep.AdamW(bag(dtype=torch.bfloat16).parameters(), offload="disk", offload_dir=FOLDER), 3
    )
    away.load_state_dict(away.state_dict())
    assert_identical(wholes(advance(away, 3, 3)), wholes(resident))
    assert away.memory()["places"]["cpu"] == 8 * len(SHAPES)


@scenario("two", "four")
def norms_are_of_whole_tensors_and_collectives_are_few():
    options = dict(lr=0.1, eps=1.0, max_grad_norm=400, percentile_clipping=0)
    runs = [advance(bnb.optim.Adam(bag(sharded).parameters(), **options), 4) for sharded in (True, False)]
    torch.testing.assert_close(*map(wholes, runs))
    torch.testing.assert_close(*([state["gnorm_vec"] for state in run.state.values()] for run in runs))
    for copies in (1, 3):
        optimizer = leanstep.SM3([param for _ in range(copies) for param in bag()], max_grad_norm=1)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            advance(optimizer, 1)
        assert all_reduce.call_count == 2 * mesh().ndim


@scenario("two", "four")
def trust_ratios_are_of_whole_tensors():
    for cls in (leanstep.LAMB, leanstep.LARS, functools.partial(bnb.optim.LAMB, max_unorm=0.1)):
        runs = [advance(cls(bag(sharded).parameters(), 0.1, state_bits=32), 3) for sharded in (True, False)]
        torch.testing.assert_close(*map(wholes, runs))


@scenario("two")
def compensated_shards_load_full_weights_and_resume():
    def build():
        model = bag(dtype=torch.bfloat16)
        return model, leanstep.AdamW(model.parameters(), weight_rounding="compensated")

    (model, optimizer), (twin, resumed), masters = build(), build(), make_params(SHAPES, seed=1)
    for param, master in zip(model, masters, strict=True):
        optimizer.load_full_weights(param, master)
        optimizer.load_full_weights(param, optimizer.full_weights(param))
        torch.testing.assert_close(whole(optimizer.full_weights(param)), master, rtol=2**-16, atol=0)
    save(model, advance(optimizer, 2), "compensated")
    twin.load_state_dict(model.state_dict()), load(twin, resumed, "compensated")
    runs = [advance(run, 2, 2) for run in (optimizer, resumed)]
    assert_identical(*([whole(run.full_weights(param)) for param in params_of(run)] for run in runs))


@scenario("two")
def a_gradient_that_is_still_a_sum_is_summed():
    param = nn.Parameter(distribute_tensor(torch.zeros(5), mesh(), [Replicate()]))
    param.grad = DTensor.from_local(torch.full((5,), [3.0, -2.0][dist.get_rank()]), mesh(), [Partial()])
    leanstep.Adam([param], lr=1).step()
    torch.testing.assert_close(param.to_local(), -torch.ones(5))


@scenario("two")
def what_cannot_work_is_refused_on_every_rank():
    with pytest.raises(ValueError, match="one rank's packed state"):
        leanstep.AdamW(bag().parameters(), checkpoint_form="packed").state_dict()
    with pytest.raises(RuntimeError, match="block_wise=False"):
        advance(bnb.optim.Adam8bit(bag().parameters(), block_wise=False), 1)
    model = nn.parallel.DistributedDataParallel(network())
    with pytest.raises(RuntimeError, match="before DDP or FSDP"):
        leanstep.AdamW(model.parameters()).step_in_backward()
    with pytest.raises(RuntimeError, match="gradient_as_bucket_view=True"):
        fit(model := network(), leanstep.AdamW(model.parameters(), grad_bits=8), 1)
    with pytest.raises(ValueError, match="FSDP1 keeps gradients"):
        leanstep.AdamW(
            FullyShardedDataParallel(network(), device_id=torch.device("cpu")).parameters(), grad_bits=8
        )
    packed = advance(leanstep.AdamW((plain := bag(False)).parameters()), 1)
    optimizer = leanstep.AdamW((model := bag()).parameters())
    with pytest.raises(ValueError, match='checkpoint_form="decoded"'):
        optimizer.load_state_dict(packed.state_dict())
    save(plain, packed, "packed")
    with pytest.raises(ValueError, match="its group says smooth_relative8, packed"):
        load(model, optimizer, "packed")
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].redistribute(placements=[Shard(1)])
    with pytest.raises(ValueError, match="sharded in another way"):
        optimizer.load_state_dict(saved)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 130), nn.GELU(), nn.Linear(130, 64), nn.Linear(64, 1)).to(dtype)


def fit(model, optimizer, steps, first=0, own_data=False):
    for step in range(first, first + steps):
        torch.manual_seed(step + 100 * own_data * dist.get_rank())
        optimizer.zero_grad()
        model(torch.randn(16, 64, dtype=params_of(optimizer)[0].dtype)).square().mean().backward()
        optimizer.step()
    return optimizer


@scenario("two", each=OPTIMIZERS)
def ddp_replicas_stay_identical_and_zero_equals_them(name):
    def build(zero):
        model = nn.parallel.DistributedDataParallel(network(torch.bfloat16))
        cls, options = OPTIMIZERS[name], dict(weight_rounding="stochastic", max_grad_norm=0.01)
        if not zero:
            return model, cls(model.parameters(), **options)
        return model, ZeroRedundancyOptimizer(
            model.parameters(), getattr(cls, "func", cls), **getattr(cls, "keywords", {}), **options
        )

    expected = wholes(fit(*build(False), 6, own_data=True))
    replicas = [None] * dist.get_world_size()
    dist.all_gather_object(replicas, expected)
    assert_identical(*replicas)

    model, zero = build(True)
    fit(model, zero, 3, own_data=True).consolidate_state_dict()
    saved = [zero.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    twin, resumed = build(True)
    twin.load_state_dict(model.state_dict()), resumed.load_state_dict(saved[0])
    assert_identical(wholes(fit(twin, resumed, 3, 3, own_data=True)), expected)


@scenario("two", each=["FSDP2", "tensor parallel"])
@scenario("four", each=["HSDP", "FSDP2 with tensor parallel"])
def real_models_train_and_resume(layout):
    def build(cls):
        model = network()
        if "tensor parallel" in layout:
            parallelize_module(
                model,
                mesh()["b"] if mesh().ndim == 2 else mesh(),
                {"0": ColwiseParallel(), "2": RowwiseParallel()},
            )
        if "SDP" in layout:
            fully_shard(model, mesh=mesh()["a"] if "with" in layout else mesh())
        return model, cls(model.parameters(), lr=0.003, max_grad_norm=0.1)

    for cls in (leanstep.AdamW, leanstep.SM3):
        single = network()
        expected = wholes(fit(single, cls(single.parameters(), lr=0.003, max_grad_norm=0.1), 6))
        model, optimizer = build(cls)
        save(model, fit(model, optimizer, 3), f"{layout}-{cls.__name__}")
        twin, resumed = build(cls)
        twin.load_state_dict(model.state_dict())
        load(twin, resumed, f"{layout}-{cls.__name__}")
        assert_identical(wholes(fit(twin, resumed, 3, 3)), wholes(fit(model, optimizer, 3, 3)))
        assert travel_error(wholes(optimizer), expected, list(network().parameters())) < 0.05


@scenario("two")
def sharded_moments_are_set_assigned_and_kept_while_idle():
    def build():
        params = [nn.Parameter(distribute_tensor(x.detach(), mesh(), [Shard(0)])) for x in make_params()]
        return leanstep.RMSprop(params, momentum=0.9, centered=True)

    def step(optimizer, **options):
        optimizer.param_groups[0].update(options)
        for param in params_of(optimizer):
            param.grad = param.detach().sin()
        optimizer.step()
        return optimizer

    optimizer, expected = step(step(build())), step(step(build()))
    for run in (optimizer, expected):
        step(run, momentum=0, centered=False)
    optimizer.load_state_dict(optimizer.state_dict())
    for param in params_of(optimizer):
        optimizer.set_moments(param, square_avg=whole(optimizer.moments(param)["square_avg"]))
        optimizer.set_moments(param, **optimizer.moments(param))
        optimizer.state[param].update(optimizer.moments(param))
    assert_identical(*(wholes(step(run, momentum=0.9, centered=True)) for run in (optimizer, expected)))


@scenario("two")
def a_partition_can_be_named():
    params, copies = (make_params([(50, 100)] * 2) for _ in range(2))
    give_grads(params, 0), give_grads(copies, 0)
    optimizer = leanstep.SGD([params[dist.get_rank()]], lr=1, max_grad_norm=1)
    optimizer.set_partition_group(dist.group.WORLD)
    optimizer.step(), leanstep.SGD(copies, lr=1, max_grad_norm=1).step()
    assert_identical(params[dist.get_rank()], copies[dist.get_rank()])


@scenario("two", "three", "four")
def rows_columns_and_totals_are_of_whole_tensors():
    for cls in (example_rules.Adafactor, functools.partial(leanstep.Prodigy, d0=1e-2)):
        runs = [advance(cls(bag(sharded).parameters(), state_bits=32), 4) for sharded in (True, False)]
        torch.testing.assert_close(*map(wholes, runs))
        resumed = cls(bag().parameters(), state_bits=32)
        resumed.load_state_dict(runs[0].state_dict())
        assert_identical(*(list(run.state.values()) for run in (resumed, runs[0])))
    for name in ("Adafactor", "FairseqAdafactor", "CAME", "Muon", "NorMuon"):
        for options in ({"flatten": True}, {"flatten": False}) if "Muon" in name else ({},):
            runs = [OPTIMIZERS[name](bag(x).parameters(), state_bits=32, **options) for x in (True, False)]
            ours, single = (wholes(advance(run, 2)) for run in runs)
            for a, b, start in zip(ours, single, make_params(SHAPES), strict=True):
                assert travel_error([a], [b], [start]) < 1e-5, (name, options, a.shape)


@scenario("two")
def zero_clips_when_one_rank_has_no_gradients():
    params, copies = (make_params([(50, 100)] * 2) for _ in range(2))
    zero = ZeroRedundancyOptimizer(params, leanstep.SGD, lr=1, max_grad_norm=1)
    give_grads(params[:1], 0), give_grads(copies[:1], 0)
    zero.step(), leanstep.SGD(copies, lr=1, max_grad_norm=1).step()
    assert_identical(params, copies)

    # The meta device stands for a GPU. Whatever the back end is called, no rank may offer a CPU tensor.
    zero = ZeroRedundancyOptimizer(make_params([(3,)] * 2, device="meta"), leanstep.SGD, max_grad_norm=1)
    with mock.patch.object(dist, "all_reduce") as all_reduce:
        zero.optim.step()
    assert all_reduce.call_args.args[0].is_meta


@scenario("two")
def the_norms_of_shards_are_gathered_without_a_copy_that_a_capture_forbids():
    params = [nn.Parameter(distribute_tensor(x.detach(), mesh(), [Shard(0)])) for x in make_params()]
    for param in params:
        param.grad = torch.ones_like(param)
    with mock.patch.object(torch, "tensor", wraps=torch.tensor) as from_host:
        leanstep.SGD(params, max_grad_norm=1).step()
    from_host.assert_not_called()


@scenario("two")
def fsdp1_gathers_and_scatters_its_state():
    def build(cls=leanstep.AdamW, **options):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=False)
        return model, cls(model.parameters(), **options)

    model, optimizer = build()
    saved = FullyShardedDataParallel.optim_state_dict(model, fit(model, optimizer, 3))
    twin, resumed = build()
    params_of(resumed)[0].data.copy_(params_of(optimizer)[0])
    resumed.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(twin, resumed, saved))
    assert_identical(wholes(fit(twin, resumed, 3, 3)), wholes(fit(model, optimizer, 3, 3)))
    assert next(iter(resumed.state.values()))["exp_avg"].dtype == torch.int8
    for pair in (
        build(max_grad_norm=1),
        *map(build, (leanstep.SM3, leanstep.LAMB, leanstep.Adafactor, leanstep.Muon)),
    ):
        with pytest.raises(RuntimeError, match="FSDP1"):
            fit(*pair, 1)


def sharded_network(dtype=torch.float32):
    model = network(dtype)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh())
    return model


def accumulate(model, optimizer, steps, first=0, handle=None, scaler=None):
    for step in range(first, first + steps):
        for part in range(3):
            torch.manual_seed(step + 10 * part + 100 * dist.get_rank())
            loss = model(torch.randn(16, 64, dtype=params_of(optimizer)[0].dtype)).square().mean()
            with handle.accumulate() if handle and part < 2 else contextlib.nullcontext():
                (scaler.scale(loss) if scaler else loss).backward()
        if handle:
            assert all(param.grad is None for param in model.parameters())
        if scaler:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 or handle is not None)
    return optimizer


@scenario("two", "four")
def shards_of_gradients_are_packed_accumulated_and_clipped():
    runs = []
    for bits in (None, 8):
        optimizer = leanstep.SGD((model := sharded_network()).parameters(), lr=1, grad_bits=bits)
        runs.append(wholes(accumulate(model, optimizer, 3, scaler=torch.amp.GradScaler("cpu"))))
    assert 1e-4 < travel_error(runs[1], runs[0], network().parameters()) < 0.03
    assert optimizer.memory()["backend"] == "numba"
    model(torch.randn(16, 64)).sum().backward()
    grad = model[0].weight.grad
    assert type(grad.to_local()).__name__ == "PackedGradient"
    torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
    assert grad.full_tensor().abs().max() == 0.01
    with pytest.raises(RuntimeError, match="8-bit gradient"):
        dist.all_reduce(grad.to_local())


@scenario("two")
def shards_that_are_swapped_in_are_packed_before_their_first_step():
    optimizer = leanstep.AdamW(network().parameters(), grad_bits=8)
    optimizer.param_groups[0]["params"] = list(
        (model := sharded_network()).parameters()
    )  # as Accelerate does
    fit(model, optimizer, 1)
    assert type(model[0].weight.grad.to_local()).__name__ == "PackedGradient"


@scenario("two")
def packed_shards_resume_exactly():
    def build():
        return (model := sharded_network(torch.bfloat16)), leanstep.AdamW(model.parameters(), grad_bits=8)

    model, optimizer = build()
    save(model, accumulate(model, optimizer, 2), "packed gradients")
    twin, resumed = build()
    twin.load_state_dict(model.state_dict())
    load(twin, resumed, "packed gradients")
    assert_identical(wholes(accumulate(twin, resumed, 2, 2)), wholes(accumulate(model, optimizer, 2, 2)))


@scenario("two", "four", each=["AdamW", "LAMB", "Adafactor"])
def shards_step_in_backward(name):
    for bits in (None, 8):
        runs = []
        for bucket in (None, 0, 1 << 20):
            optimizer = OPTIMIZERS[name]((model := sharded_network()).parameters(), grad_bits=bits)
            handle = None if bucket is None else optimizer.step_in_backward(bucket)
            runs.append(wholes(accumulate(model, optimizer, 3, handle=handle)))
            assert_identical(runs[-1], runs[0])
    optimizer = leanstep.SGD((model := sharded_network()).parameters(), lr=1)
    accumulate(model, optimizer, 1, handle=optimizer.step_in_backward(max_tensor_norm=1e-3))
    for moved, start in zip(wholes(optimizer), network().parameters(), strict=True):
        assert (moved - start).norm().item() == pytest.approx(1e-3, rel=0.01)


def main(suite, size, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(FOLDER / f"store-{suite}"), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=90)
    )
    results = {}
    for name, run in SUITES[suite].items():
        try:
            results[name] = run()
        except BaseException:  # pytest's own failures are not Exceptions
            results[name] = traceback.format_exc()
    print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:4]))
