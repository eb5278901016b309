"""Overrides from the manager's attributes, from bitsandbytes' own manager and from Trainer."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from helpers import assert_identical, clone, make_params, params_of, run_python, through_file, train

import leanstep.bnb as bnb

MANAGER = bnb.optim.GlobalOptimManager.get_instance()


@pytest.fixture(autouse=True)
def no_overrides():
    MANAGER.initialize()
    yield
    MANAGER.initialize()


@pytest.fixture
def bitsandbytes():
    module = pytest.importorskip("bitsandbytes")
    yield module
    module.optim.GlobalOptimManager.get_instance().initialize()


def width(optimizer, param):
    state = optimizer.state[param]
    return 8 * state.get("exp_avg", state.get("state1")).itemsize


def first_width(params):
    return width(train(bnb.optim.Adam8bit(params, backend="torch"), 1), params[0])


def test_the_managers_attributes_can_be_written_and_cleared():
    layer = torch.nn.Linear(64, 64)
    wide = {"optim_bits": 32}
    for name, value in (
        ("pid2config", {id(layer.weight): wide}),
        ("index2config", {(0, 0): wide}),
        ("module_weight_config_triple", [(layer, "weight", wide)]),
    ):
        setattr(MANAGER, name, value)
        assert first_width([layer.weight]) == 32 and getattr(MANAGER, name) == value
        getattr(MANAGER, name).clear()
        assert first_width([layer.weight]) == 8


def test_the_managers_attributes_show_the_overrides_of_living_parameters():
    layer = bnb.nn.Embedding(4, 4)
    MANAGER.override_config(layer.weight, "optim_bits", 8)
    MANAGER.override_config(layer.weight, "state_bits", 16)
    assert MANAGER.pid2config == {id(layer.weight): {"optim_bits": 16}} and MANAGER.uses_config_override
    assert MANAGER.module_weight_config_triple[0] == (layer, "weight", {"optim_bits": 32})
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None and not MANAGER.pid2config and not MANAGER.module_weight_config_triple


def test_overrides_on_the_manager_of_bitsandbytes_are_followed(bitsandbytes):
    weight = bitsandbytes.nn.StableEmbedding(100, 64).weight
    params = [weight, *make_params()]
    config = {"lr": 0, "betas": [0.5, 0.5], "colour": "red"}
    bitsandbytes.optim.GlobalOptimManager.get_instance().override_config(params[1:3], key_value_dict=config)
    MANAGER.override_config(params[2], "lr", 0.1)
    start = clone(params)
    with pytest.warns(UserWarning, match="cannot override colour"):
        optimizer = train(bnb.optim.Adam8bit(params, backend="torch"), 1)
    assert [width(optimizer, param) for param in params] == [32, 8, 8, 32]
    assert list(map(torch.equal, params, start)) == [False, True, False, False]
    assert_identical(params_of(train(copy.deepcopy(optimizer), 1))[1], start[1])


@pytest.mark.parametrize(("saved_bits", "bits"), [(8, 32), (32, 8)])
def test_a_checkpoint_from_before_an_override_loads(saved_bits, bits):
    saved = train(bnb.optim.Adam(make_params(), optim_bits=saved_bits, backend="torch"), 2)
    params = clone(params_of(saved))
    MANAGER.override_config(params[0], "optim_bits", bits)
    resumed = bnb.optim.Adam(params, backend="torch")
    resumed.load_state_dict(through_file(saved.state_dict()))
    assert_identical(resumed.moments(params[0]), saved.moments(params_of(saved)[0]))
    train(resumed, 1)
    assert [width(resumed, param) for param in params[:2]] == [bits, saved_bits]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(100, 64)
        self.head = torch.nn.Linear(64, 100)

    def forward(self, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.embedding(labels)), labels)}


def make_trainer(folder, cls, options):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"labels": k} for k in range(32)]
    return transformers.Trainer(
        Model(), arguments, train_dataset=rows, optimizer_cls_and_kwargs=(cls, options)
    )


def widths(trainer):
    return [width(trainer.optimizer, layer.weight) for layer in trainer.model.children()]


@pytest.mark.parametrize(
    ("choose", "options", "expected"),
    [
        (lambda optim: optim.AdamW, {"optim_bits": 8}, [32, 8]),
        (lambda optim: optim.Lion, {"optim_bits": 8}, [32, 8]),
        (lambda optim: optim.AdamW8bit, {}, [8, 8]),
        (lambda optim: type("Custom", (optim.AdamW,), {}), {"optim_bits": 8}, [8, 8]),
    ],
)
def test_trainer_treats_embeddings_as_under_bitsandbytes(bitsandbytes, tmp_path, choose, options, expected):
    for library, extra in ((bnb, {"backend": "torch"}), (bitsandbytes, {})):
        trainer = make_trainer(tmp_path, choose(library.optim), options | extra)
        train(trainer.create_optimizer(), 1)
        assert widths(trainer) == expected


def test_trainers_rule_holds_through_a_resume_without_bitsandbytes(tmp_path, monkeypatch):
    options = {"optim_bits": 8, "backend": "torch"}
    whole = make_trainer(tmp_path, bnb.optim.AdamW, options)
    resumed = make_trainer(tmp_path, bnb.optim.AdamW, options)
    for name in ("bitsandbytes", "bitsandbytes.optim.optimizer"):
        monkeypatch.setitem(sys.modules, name, None)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert widths(whole) == widths(resumed) == [32, 8]
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    assert first_width(list(Model().parameters())) == 8


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_with_8_bit_embeddings_resumes_under_state_bits(tmp_path):
    import torch.distributed.checkpoint as dcp

    saved = train(bnb.optim.AdamW(Model().parameters(), optim_bits=8, backend="torch"), 2)
    dcp.save({"state": saved.state_dict()["state"]}, checkpoint_id=tmp_path)
    trainer = make_trainer(tmp_path, bnb.optim.AdamW, {"state_bits": 8, "backend": "torch"})
    states = train(trainer.create_optimizer(), 1).state_dict()["state"]
    dcp.load({"state": {0: states[0]}}, checkpoint_id=tmp_path)
    assert_identical(states[0], saved.state_dict()["state"][0])


def test_a_step_imports_neither_library():
    code = """
import sys, torch, leanstep.bnb as bnb
weight = torch.nn.Parameter(torch.ones(4))
weight.grad = torch.ones(4)
bnb.optim.AdamW([weight], optim_bits=8, backend="torch").step()
print("bitsandbytes" in sys.modules, "transformers" in sys.modules)
"""
    assert run_python("-c", code).stdout.split() == ["False", "False"]
