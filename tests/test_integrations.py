"""`optimizer_for` and the axolotl plugin take everything from the trainer's own arguments."""

import copy
import doctest
import importlib
import inspect
import sys
from types import ModuleType, SimpleNamespace

import pytest
from helpers import assert_identical, assert_same_run, make_params, params_of

import leanstep
from leanstep import bnb
from leanstep.engine.hyperparams import COMMON
from leanstep.engine.optimizer import Optimizer
from leanstep.integrations.choice import check_choice, optimizer_classes
from leanstep.integrations.options import parse_options
from leanstep.integrations.training_arguments import MEMORY_SAVING
from leanstep.integrations.transformers import optimizer_for
from leanstep.rule import NonNegative, rule

transformers = pytest.importorskip("transformers")

from tiny_training import END, MIDDLE, RATE, tiny_arguments, tiny_model, tiny_trainer, weights  # noqa: E402

CLASSES = [*optimizer_classes(leanstep).values(), *optimizer_classes(bnb.optim).values()]


def built(folder, optimizer=None, options=None, **changes):
    arguments = tiny_arguments(folder, **changes)
    choice = optimizer_for(arguments, optimizer, **(options or {}))
    return tiny_trainer(arguments, optimizer_cls_and_kwargs=choice).create_optimizer()


def test_every_name_for_bitsandbytes_and_torchao_is_replaced():
    tables = importlib.import_module("transformers.trainer_optimizer")
    names = {name.value for name in (*tables._BITSANDBYTES_OPTIMIZERS, *tables._TORCHAO_OPTIMIZERS)}
    assert names <= MEMORY_SAVING.keys()


@pytest.mark.parametrize(
    ("name", "optim_args"),
    [
        *((name, None) for name in MEMORY_SAVING if "torch" not in name),
        ("ademamix_8bit", "beta1=0.7, beta3=0.999,alpha=2,t_alpha=100,t_beta3=50,eps=1e-7"),
    ],
)
def test_an_equivalent_has_the_options_that_trainer_gives_bitsandbytes(name, optim_args, tmp_path):
    pytest.importorskip("bitsandbytes")
    arguments = tiny_arguments(tmp_path, optim=name, optim_args=optim_args)
    their_class, their_keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    cls, keywords = optimizer_for(arguments)
    assert cls is getattr(bnb.optim, their_class.__name__)
    assert cls(make_params(), **keywords).defaults == cls(make_params(), **their_keywords).defaults


@pytest.mark.parametrize(
    ("name", "optim_args", "bits", "rounding"),
    [
        ("adamw_torch_8bit", None, 8, "nearest"),
        ("adamw_torch_4bit", "block_size=256,bf16_stochastic_round=yes", 4, "stochastic"),
        ("adamw_torch_fused", "betas=(0.8, 0.95),state_bits=16", 16, "stochastic"),
    ],
)
def test_the_equivalents_of_torchao_and_torch(name, optim_args, bits, rounding, tmp_path):
    optimizer = built(tmp_path, optim=name, optim_args=optim_args)
    assert type(optimizer) is leanstep.AdamW
    options = ("lr", "betas", "eps", "weight_decay", "state_bits", "weight_rounding")
    assert [[group[name] for name in options] for group in optimizer.param_groups] == [
        [RATE, (0.8, 0.95), 1e-6, decay, bits, rounding] for decay in (0.05, 0.0)
    ]


@pytest.mark.filterwarnings("ignore:Prodigy finds")
@pytest.mark.parametrize("name", optimizer_classes(leanstep))
def test_every_class_takes_trainers_arguments(name, tmp_path):
    optimizer = built(tmp_path, name)
    assert type(optimizer) is getattr(leanstep, name)
    groups = optimizer.param_groups
    assert {(group["lr"], group["weight_decay"]) for group in groups} == {(RATE, 0.05), (RATE, 0)}
    assert {group.get("use_muon") for group in groups} == ({True, False} if "Muon" in name else {None})
    expected = (0.9, 0.99) if name == "Lion" else (0.8, 0.95)
    assert optimizer.defaults.get("betas", expected)[:2] == expected


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [
        ({"betas": (0.9, 0.999), "eps": 1e-8}, {"betas": (0.8, 0.95), "eps": 1e-6}),
        ({"betas": (0.9, 0.999, 0.9999), "eps": (1e-30, 1e-16)}, {"betas": (0.8, 0.95, 0.9999)}),
        ({"momentum": 0.95, "eps": 1e-7, "betas": (0.9, 0.95)}, {"betas": (0.8, 0.95)}),
        ({"momentum": 0.95, "eps": 1e-7}, {}),
        ({"eps": (1e-30, 1e-3)}, {}),
        ({"betas": (0.9, 0.99)}, {}),
    ],
    ids=["prodigy", "came", "muon-with-adamw", "muon", "adafactor", "lion"],
)
def test_a_new_class_is_found_and_gets_only_what_means_the_same(defaults, expected, tmp_path, monkeypatch):
    @rule(hyperparams={name: NonNegative(value) for name, value in {"lr": 1.0, **defaults}.items()})
    def descent(p, g, state, hp):
        return p - hp.lr * g

    class Newcomer(Optimizer, rule=descent):
        pass

    monkeypatch.setattr(leanstep, "Newcomer", Newcomer, raising=False)
    monkeypatch.setattr(leanstep, "__all__", [*leanstep.__all__, "Newcomer"])
    cls, keywords = optimizer_for(tiny_arguments(tmp_path), "newcomer")
    assert (cls, dict(keywords)) == (Newcomer, {"lr": RATE, **expected})


@pytest.mark.parametrize("name", COMMON)
def test_every_common_option_can_be_set(name, tmp_path):
    options = parse_options([f"{name}={COMMON[name]}"])
    check_choice(None, options)
    for optim in MEMORY_SAVING:
        cls, keywords = optimizer_for(tiny_arguments(tmp_path, optim=optim), **options)
        assert cls(make_params([(2, 2)]), **keywords).defaults[name] == COMMON[name]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: f"{cls.__module__}.{cls.__name__}")
def test_every_keyword_can_be_written_as_text(cls):
    parameters = inspect.signature(cls).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.default is not x.empty} | {"lr": 1.0}
    options = parse_options(f"{name}={value}" for name, value in defaults.items())
    assert cls(make_params(), **options).defaults == cls(make_params(), **defaults).defaults


def test_an_option_of_any_class_passes_when_none_is_named():
    assert check_choice(None, {"momentum": 0.9, "nesterov": True}) is None
    with pytest.raises(ValueError, match="not 'fast'"):
        check_choice(None, {"momentum": "fast"})


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"optim": "lomo"}, 'no equivalent of optim="lomo"'),
        ({"optimizer": "AdamWW"}, "Did you mean AdamW"),
        ({"optimizer": print}, "as a class or a name"),
        ({"options": {"lr": 0.1}}, "trainer's own learning_rate"),
        ({"options": {"state_bits": 5}}, "state_bits must be"),
        ({"optim_args": "weight_decay=0.1"}, "trainer's own weight_decay"),
        ({"optim_args": "block_size=2048"}, "Remove block_size"),
        ({"optim_args": "bf16_stochastic_round=perhaps"}, "must be True or False"),
        ({"optim_args": "betas=[0.8,0.9],beta1=0.5"}, "Keep one form"),
        ({"optim_args": "eps"}, "With optim_args='eps'.* not of the form key=value"),
    ],
)
def test_a_bad_choice_is_refused(choice, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        built(tmp_path, **choice)


def test_adapters_and_arguments_that_come_later_are_followed(tmp_path):
    """TRL adds the adapters inside its constructor, and a hyperparameter search rewrites the arguments."""
    peft = pytest.importorskip("peft")

    def run(resume=None):
        arguments = tiny_arguments(tmp_path, learning_rate=1.0)
        choice = optimizer_for(arguments, state_bits=4, min_quantized_numel=64)
        model = peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
        trainer = tiny_trainer(arguments, model, optimizer_cls_and_kwargs=choice)
        arguments.learning_rate = RATE
        trainer.train(resume_from_checkpoint=resume)
        assert all(param.any() for name, param in model.named_parameters() if "lora_B" in name)
        return trainer.optimizer.optimizer

    unbroken = run()
    assert (unbroken.param_groups[0]["initial_lr"], unbroken.param_groups[0]["state_bits"]) == (RATE, 4)
    assert len(params_of(unbroken)) == 4
    assert_same_run(run(str(tmp_path / MIDDLE)), unbroken)


def test_the_docstring():
    test = doctest.DocTestParser().get_doctest(optimizer_for.__doc__, {}, "optimizer_for", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.fixture
def plugin(monkeypatch):
    """The plugin's module, over an empty base class. `real_trainers.py` runs it in axolotl itself."""
    base = ModuleType("axolotl.integrations.base")
    base.BasePlugin = object
    monkeypatch.setitem(sys.modules, base.__name__, base)
    yield importlib.import_module("leanstep.integrations.axolotl")
    del sys.modules["leanstep.integrations.axolotl"]


def test_the_plugin_chooses_for_the_trainer(plugin, tmp_path):
    keys = plugin.LeanstepKeys(leanstep_optimizer="lion", leanstep_options={"state_bits": 16})
    config = SimpleNamespace(optimizer="muon", **keys.model_dump())
    trainer = tiny_trainer(tiny_arguments(tmp_path))
    plugin.LeanstepPlugin().post_trainer_create(config, trainer)
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is leanstep.Lion
    assert (optimizer.defaults["lr"], optimizer.defaults["state_bits"]) == (RATE, 16)
    with pytest.raises(ValueError, match="With `optimizer: muon`, axolotl or another plugin builds"):
        plugin.LeanstepPlugin().post_trainer_create(config, trainer)


@pytest.mark.parametrize("way", ["optimizer_for", "plugin"])
def test_a_schedule_free_run_saves_the_average_and_resumes(way, plugin, tmp_path):
    def run(folder, way, resume=None, **changes):
        arguments = tiny_arguments(tmp_path / folder, optim="schedule_free_adamw", warmup_steps=2, **changes)
        choice = {"optimizer_cls_and_kwargs": optimizer_for(arguments, state_bits=32)}
        trainer = tiny_trainer(arguments, **choice if way == "optimizer_for" else {})
        if way == "plugin":
            config = SimpleNamespace(leanstep_optimizer=None, leanstep_options={"state_bits": 32})
            plugin.LeanstepPlugin().post_trainer_create(config, trainer)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    ours, theirs = run("ours", way), run("theirs", "Trainer's own")
    theirs.optimizer.eval()
    theirs.save_model(tmp_path / "average")
    saved, y = weights(tmp_path / "ours" / END), weights(tmp_path / "theirs" / END)
    assert (saved - weights(tmp_path / "average")).norm() < 0.01 * (saved - y).norm()
    run("resumed", way, str(tmp_path / "ours" / MIDDLE))
    assert_identical(weights(tmp_path / "resumed" / END), saved)

    ours.optimizer.train()
    copy.deepcopy(ours.model).state_dict()
    assert ours.optimizer.param_groups[0]["train_mode"]
    ours._load_from_checkpoint(str(tmp_path / "ours" / MIDDLE))  # as load_best_model_at_end does
    ours.save_model(tmp_path / "best")
    assert_identical(weights(tmp_path / "best"), weights(tmp_path / "ours" / MIDDLE))


def test_prodigy_warns_of_a_learning_rate_for_adam(tmp_path):
    with pytest.warns(UserWarning, match="Set learning_rate=1"):
        optimizer_for(tiny_arguments(tmp_path), "Prodigy")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"leanstep_optimizer": "AdamWW"}, "Did you mean AdamW"),
        ({"leanstep_options": {"state_bit": 4}}, "Did you mean 'state_bits'"),
        ({"leanstep_options": {"weight_decay": 0.1}}, "trainer's own weight_decay"),
        ({"leanstep_options": "state_bits=4"}, "valid dictionary"),
    ],
)
def test_the_plugin_checks_its_keys_with_the_configuration(keys, message, plugin):
    with pytest.raises(ValueError, match=message):
        plugin.LeanstepKeys(**keys)
