"""Neither a signal nor another thread finds half of a save or a load, and impossible values do not load."""

import copy
import itertools
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from catalog import ENTRIES
from helpers import (
    assert_identical,
    give_grads,
    make_params,
    oracle,
    params_of,
    start_of,
    through_file,
    train,
    unchanged,
)

import leanstep
from leanstep.engine.batches import Batch


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupted_at(moment, action):
    """Run `action` with a Ctrl-C at this one of its Python calls. Return whether it had so many."""
    calls = itertools.count()
    try:
        sys.settrace(lambda *_: signal.raise_signal(signal.SIGINT) if next(calls) == moment else None)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(calls) > moment


def small(lr, steps):
    return train(leanstep.AdamW(make_params([(8,), (9,)]), lr, min_quantized_numel=9, backend="torch"), steps)


def widen_and_save(optimizer):
    optimizer.param_groups[0]["state_bits"] = 32
    optimizer.state_dict()


@pytest.mark.parametrize("action", ["load", "save", "set_moments"])
def test_ctrl_c_at_any_moment_leaves_the_old_state_or_the_new(action, ctrl_c):
    old, new = small(0.1, 1).state_dict(), small(0.2, 2).state_dict()
    actions = {
        "load": lambda optimizer: optimizer.load_state_dict(new),
        "save": widen_and_save,
        "set_moments": lambda optimizer: optimizer.set_moments(params_of(optimizer)[1], step=5),
    }
    optimizer, seen = small(0.1, 0), set()
    for moment in itertools.chain(range(40), itertools.count(40, 17)):
        optimizer.load_state_dict(old)
        if not interrupted_at(moment, lambda: actions[action](optimizer)):
            break
        saved = optimizer.state_dict()
        seen.add((saved["param_groups"][0]["lr"], *(int(state["step"]) for state in saved["state"].values())))
    assert seen == {
        (0.1, 1, 1),
        {"load": (0.2, 2, 2), "save": (0.1, 1, 1), "set_moments": (0.1, 1, 5)}[action],
    }


def test_a_handler_that_saves_before_a_job_is_stopped_sees_a_whole_step(monkeypatch):
    optimizer, saved = train(leanstep.AdamW(make_params()), 1), []
    step = Batch.step
    monkeypatch.setattr(Batch, "step", lambda *x: (step(*x), signal.raise_signal(signal.SIGTERM)))
    before = signal.signal(signal.SIGTERM, lambda *_: saved.append(copy.deepcopy(optimizer.state_dict())))
    try:
        train(optimizer, 1, 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert_identical([x["state"] for x in saved], [optimizer.state_dict()["state"]])


COPIES = {
    "packed": lambda optimizer: through_file(optimizer.state_dict())["state"],
    "decoded": lambda optimizer: optimizer.state_dict()["state"],
    "exported": lambda optimizer: optimizer.export_state_dict("torch")["state"],
    "deepcopy": lambda optimizer: copy.deepcopy(optimizer).state,
    "pickle": lambda optimizer: pickle.loads(pickle.dumps(optimizer)).state,
}


@pytest.mark.parametrize("way", COPIES)
def test_a_thread_that_saves_gets_one_steps_state_and_undoes_no_step(way):
    params = make_params([(20_000,)] * 12)
    optimizer = leanstep.AdamW(params, checkpoint_form="decoded" if way == "decoded" else "packed")
    give_grads(params, 0)
    optimizer.step()
    steps = 1
    with ThreadPoolExecutor(1) as pool:
        for bits in (32, 8, 16, 8):
            optimizer.param_groups[0]["state_bits"] = bits
            saving = pool.submit(COPIES[way], optimizer)
            while not saving.done():
                optimizer.step()
                steps += 1
            assert len({int(state["step"]) for state in saving.result().values()}) == 1
    assert {int(state["step"]) for state in optimizer.state.values()} == {steps}


def test_a_load_in_another_thread_comes_between_two_steps():
    optimizer, saved = small(0.1, 1), small(0.0, 2).state_dict()
    loader = threading.Thread(target=optimizer.load_state_dict, args=(saved,))
    read_groups = optimizer._groups

    def groups():
        found = read_groups()
        if loader.ident is None:
            loader.start()
            loader.join(0.3)
        return found

    optimizer._groups = groups
    optimizer.step()
    loader.join()
    assert_identical(optimizer.state_dict()["state"], saved["state"])


def test_the_thread_that_steps_gets_the_live_tensors():
    optimizer = small(0.1, 1)
    assert (
        optimizer.state_dict()["state"][1]["exp_avg"] is optimizer.state[params_of(optimizer)[1]]["exp_avg"]
    )


SCALES = {
    "huge": lambda x: x * 1e30 if x.is_floating_point() else x | 0x7F7F7F7F,
    "negative": torch.neg,
    "zero": torch.zeros_like,
    "cast": lambda x: x.int() if x.is_floating_point() else x.float(),
    "a bit flipped": lambda x: (x.view(torch.int32) ^ (0x110 if x.itemsize == 4 else 0x8002)).view(x.dtype),
}


@pytest.mark.parametrize("damage", SCALES)
@pytest.mark.parametrize("name", ["AdamW", "AdamW 4-bit", "Lion"])
def test_scales_that_no_encoder_writes_are_refused(name, damage):
    optimizer = train(ENTRIES[name].build(make_params([(64, 80)])), 2, scale=1e-3)
    for key in (key for key in optimizer.state_dict()["state"][0] if key.endswith("_scale")):
        saved = through_file(optimizer.state_dict())
        saved["state"][0][key] = SCALES[damage](saved["state"][0][key])
        if (name, damage, key) != ("AdamW 4-bit", "zero", "exp_avg_sq_scale"):  # there zero is a scale
            with unchanged(optimizer), pytest.raises(ValueError, match="Nothing was changed"):
                optimizer.load_state_dict(saved)


def huge(like):
    """It claims a petabyte, and holds one element."""
    return like.flatten()[:1].clone().expand(2**25, 2**25)


SOURCES = {
    "ours": lambda: (train(leanstep.AdamW(make_params()), 1).state_dict(), leanstep.AdamW(make_params())),
    "torch's": lambda: (
        train(torch.optim.RMSprop(make_params(), centered=True), 1).state_dict(),
        leanstep.RMSprop(make_params()),
    ),
    "bitsandbytes'": lambda: (
        (case := oracle("bnb_family")["cases"]["AdEMAMix8bit_scheduled"])["state_dict"],
        leanstep.AdEMAMix(start_of(case)),
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_wrong_shape_is_refused_before_it_is_copied(source):
    saved, optimizer = SOURCES[source]()
    state, group = saved["state"][0], saved["param_groups"][0]
    state = state.get("__bnb_optimizer_quant_state__", state)
    places = [(state, key) for key, x in state.items() if isinstance(x, torch.Tensor)]
    for place, key in [*places, *((group, key) for key in ("lr", "eps", "betas") if key in group)]:
        before, place[key] = place[key], huge(torch.as_tensor(place[key]))
        with pytest.raises(ValueError, match="Nothing was changed"):
            optimizer.load_state_dict(saved)
        place[key] = before
