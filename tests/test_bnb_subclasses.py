"""The methods of bitsandbytes that a subclass overrides are called or refused."""

import inspect

import pytest
import torch
from helpers import assert_identical, assert_same_run, give_grads, make_params, params_of, train, unchanged

import leanstep.bnb as bnb

REFUSED = ["update_step", "init_state", "get_config", "get_state_buffer", "fill_qmap"]
CALLED = {"check_overrides": 1, "to_gpu": 1, "prefetch_state": 6}
WAYS = ["subclass", "mixin", "later mixin", "class", "instance"]


def build(cls=bnb.optim.AdamW8bit):
    return cls(make_params(), backend="torch")


def overriding(name, method, way):
    mixin = type("Mixin", (), {name: method})
    bases = {"mixin": (mixin, bnb.optim.AdamW8bit), "later mixin": (bnb.optim.AdamW8bit, mixin)}
    members = {name: method} if way == "subclass" else {}
    optimizer = build(type("Custom", bases.get(way, (bnb.optim.AdamW8bit,)), members))
    if way == "class":
        setattr(type(optimizer), name, method)
    if way == "instance":
        setattr(optimizer, name, method.__get__(optimizer))
    return optimizer


def test_every_method_of_bitsandbytes_is_covered():
    theirs = pytest.importorskip("bitsandbytes").optim.AdamW8bit
    names = {name for name, _ in inspect.getmembers(theirs, callable)} - set(dir(torch.optim.Optimizer))
    assert names == {*REFUSED, *CALLED}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", REFUSED)
def test_a_method_that_replaces_part_of_the_step_is_refused(name, way):
    optimizer = overriding(name, lambda self, *arguments: None, way)
    give_grads(params_of(optimizer), 0)
    for action in (optimizer.step, optimizer.step_in_backward):
        with unchanged(optimizer), pytest.raises(NotImplementedError, match=f"Remove {name}"):
            action()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLED)
def test_a_method_that_prepares_the_step_is_called(name, way):
    calls = []
    optimizer = train(overriding(name, lambda self, *arguments: calls.append(arguments), way), 2)
    assert len(calls) == CALLED[name]
    assert_same_run(optimizer, train(build(), 2))


def test_what_check_overrides_registers_acts_in_the_first_step():
    class Custom(bnb.optim.AdamW8bit):
        def check_overrides(self):
            super().check_overrides()
            self.mng.override_config(params_of(self), "lr", 0)

    assert_identical(params_of(train(build(Custom), 1)), make_params())


def test_a_method_that_expects_the_state_of_bitsandbytes_is_named():
    optimizer = overriding("prefetch_state", lambda self, p: self.state[p]["state1"], "subclass")
    with unchanged(optimizer), pytest.raises(RuntimeError, match="prefetch_state did not find 'state1'"):
        train(optimizer, 1)


@pytest.mark.parametrize("name", [*REFUSED, "initialized", "name2qmap", "page_mng"])
def test_a_missing_name_explains_itself_and_probes_do_not_find_it(name):
    class Custom(bnb.optim.AdamW8bit):
        def step(self):
            getattr(super(), name)

    optimizer = build(Custom)
    assert not hasattr(optimizer, name) and not hasattr(Custom, name)
    for action in (optimizer.step, lambda: getattr(optimizer, name)):
        with pytest.raises(AttributeError, match=f"has no {name}, which belongs to bitsandbytes"):
            action()


def test_subclasses_that_need_none_of_the_methods_work():
    class Wrapping(bnb.optim.AdamW8bit):
        def step(self, closure=None):
            self.initialized = True
            return super().step(closure)

    class Replacing(bnb.optim.AdamW8bit):
        def step(self):
            for position, param in enumerate(params_of(self)):
                self.update_step(self.param_groups[0], param, 0, position)

        def update_step(self, group, p, gindex, pindex):
            p.data.zero_()

    expected = train(build(), 2)
    assert_same_run(train(build(Wrapping), 2), expected)
    assert not any(param.any() for param in params_of(train(build(Replacing), 1)))
    with pytest.warns(UserWarning, match="never calls its get_config"):
        assert_same_run(train(overriding("get_config", lambda self: {}, "subclass"), 2), expected)


def test_the_embeddings_use_what_a_subclass_replaces():
    class Custom(bnb.nn.StableEmbedding):
        def _fill_padding_idx_with_zero(self):
            self.weight.data[self.padding_idx] = 7

    layer = Custom(4, 3, padding_idx=1)
    layer.norm = torch.nn.Identity()
    assert layer(torch.tensor(1)).tolist() == [7, 7, 7]
