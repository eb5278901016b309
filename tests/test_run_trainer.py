"""Under `leanstep run`, transformers' Trainer builds our optimizers, and resumes from other libraries'."""

import pytest
from helpers import assert_identical
from launching import launch_script

pytest.importorskip("transformers")
pytest.importorskip("bitsandbytes")

from tiny_training import END, RATE, STEPS, deviation, saved_optimizer, train, weights


@pytest.fixture
def folder(tmp_path):
    """Holds a run with bitsandbytes' own 8-bit AdamW, and a run with torch's."""
    assert type(train(tmp_path / "bitsandbytes", "adamw_8bit")).__module__.startswith("bitsandbytes.")
    train(tmp_path / "torch", "adamw_torch_fused")
    return tmp_path


def saved_groups(run):
    saved = saved_optimizer(run / END)
    assert {int(state["step"]) for state in saved["state"].values()} == {STEPS}
    assert all("leanstep_format" in group for group in saved["param_groups"])
    return saved["param_groups"]


def test_trainers_names(folder):
    pytest.importorskip("torchao")
    assert type(train(folder / "torchao", "adamw_torch_8bit")).__module__.startswith("torchao.")
    source = """
        import pytest, torch, transformers
        from tiny_training import MIDDLE, tiny_arguments, tiny_trainer, train

        train("unbroken", "adamw_8bit")
        train("resumed", "adamw_8bit", f"unbroken/{MIDDLE}")
        train("from-bitsandbytes", "adamw_8bit", f"bitsandbytes/{MIDDLE}")
        train("from-torch", "adamw_8bit", f"torch/{MIDDLE}")
        train("from-torchao", "adamw_8bit", f"torchao/{MIDDLE}")

        assert type(tiny_trainer(tiny_arguments("x", optim="sgd")).create_optimizer()) is torch.optim.SGD
        trainer = tiny_trainer(tiny_arguments("x", optim="lion_8bit", optim_args="rank=4"))
        with pytest.raises(SystemExit, match="cannot replace optim=lion_8bit. With optim_args='rank=4'"):
            trainer.create_optimizer()
    """
    *replaced, kept = launch_script(folder, source)
    assert len(replaced) == 5
    assert all(
        line.startswith("replaced optim=adamw_8bit with leanstep.bnb.optim.AdamW: ") for line in replaced
    )
    assert kept.startswith("optim=sgd stays as it is")

    options = ("initial_lr", "betas", "eps", "weight_decay", "state_bits")
    for run in ("unbroken", "resumed", "from-bitsandbytes", "from-torch", "from-torchao"):
        assert [[group[name] for name in options] for group in saved_groups(folder / run)] == [
            [RATE, (0.8, 0.95), 1e-6, 0.05, 8],
            [RATE, (0.8, 0.95), 1e-6, 0.0, 8],
        ]
    embedding, attention, *_ = saved_optimizer(folder / "unbroken" / END)["state"].values()
    assert {embedding["exp_avg"].element_size(), attention["exp_avg"].element_size()} == {4, 1}
    assert_identical(weights(folder / "resumed" / END), weights(folder / "unbroken" / END))
    for original in ("bitsandbytes", "torch", "torchao"):
        assert deviation(folder / f"from-{original}", folder / original) < 0.05


def test_a_chosen_class_with_options(folder):
    source = """
        import bitsandbytes, leanstep, pytest, torch
        from tiny_training import MIDDLE, tiny_arguments, tiny_model, tiny_trainer, train

        assert type(train("unbroken", "adamw_torch")) is leanstep.AdamW
        train("from-bitsandbytes", "adamw_8bit", f"bitsandbytes/{MIDDLE}")
        train("from-torch", "adamw_torch_fused", f"torch/{MIDDLE}")

        assert leanstep.AdamW(tiny_model().parameters()).defaults["state_bits"] == 8
        with pytest.raises(SystemExit, match="chooses bitsandbytes.optim.Lion itself"):
            bitsandbytes.optim.Lion(tiny_model().parameters())
        trainer = tiny_trainer(tiny_arguments("x"), optimizer_cls_and_kwargs=(torch.optim.SGD, {}))
        with pytest.raises(SystemExit, match="chooses SGD itself"):
            trainer.train()
    """
    options = ["--optimizer=adamw", "--set=state_bits=16", "--set=lr=1e-4", "--set=weight_decay=0.2"]
    lines = launch_script(folder, source, *options)
    assert [line.partition(":")[0] for line in lines] == [
        f"replaced optim={name} with leanstep.AdamW"
        for name in ("adamw_torch", "adamw_8bit", "adamw_torch_fused")
    ]
    groups = saved_groups(folder / "unbroken")
    assert [(group["initial_lr"], group["weight_decay"]) for group in groups] == [(1e-4, 0.2), (1e-4, 0.0)]
    for original in ("bitsandbytes", "torch"):
        resumed = folder / f"from-{original}"
        assert {(group["state_bits"], group["initial_lr"]) for group in saved_groups(resumed)} == {(16, RATE)}
        assert deviation(resumed, folder / original) < 0.05


def test_set_beats_a_checkpoint(tmp_path):
    source = """
        import bitsandbytes, torch
        from helpers import make_params, train

        fresh = train(bitsandbytes.optim.AdamW8bit(make_params()), 1)
        theirs = bitsandbytes.optim.optimizer.Optimizer2State("adam", make_params(), optim_bits=8)
        ours = bitsandbytes.optim.AdamW8bit(make_params())
        ours.param_groups[0].update(state_bits=8, eps=1e-3)
        for earlier in (theirs, ours):
            resumed = bitsandbytes.optim.AdamW8bit(make_params())
            resumed.load_state_dict(train(earlier, 1).state_dict())
            train(resumed, 1)
            assert resumed.memory()["total"] == fresh.memory()["total"]
            assert resumed.param_groups[0]["state_bits"] == 4
            assert resumed.param_groups[0]["eps"] == 1e-5
            assert {int(state["step"]) for state in resumed.state.values()} == {2}
    """
    lines = launch_script(tmp_path, source, "--set", "state_bits=4", "--set", "eps=1e-5")
    assert lines[0].startswith("replaced bitsandbytes.optim.AdamW8bit")


def test_a_trainer_that_cannot_be_hooked_is_an_error(tmp_path):
    package = tmp_path / "transformers"
    package.mkdir()
    (package / "__init__.py").write_text("__version__ = '99.0'")
    source = """
        import pathlib, types, pytest, torch

        module = pathlib.Path("transformers/trainer.py")
        module.write_text("class Trainer: ...")
        with pytest.raises(SystemExit, match="cannot hook the Trainer of transformers 99.0: it lacks"):
            import transformers.trainer

        module.write_text('''if True:
            import torch

            class Trainer:
                optimizer = None
                get_optimizer_cls_and_kwargs = staticmethod(print)

                def create_optimizer(self):
                    self.optimizer = torch.optim.SGD([torch.zeros(1)])
        ''')
        from transformers.trainer import Trainer

        trainer = Trainer()
        trainer.args = types.SimpleNamespace(optim="adamw_8bit")
        with pytest.raises(SystemExit, match="it built SGD without asking"):
            trainer.create_optimizer()
    """
    (line,) = launch_script(tmp_path, source)
    assert line.startswith("warning: no optimizer was replaced")
