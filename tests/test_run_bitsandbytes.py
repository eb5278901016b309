"""Under `leanstep run`, `bitsandbytes.optim` gives our classes, whether or not bitsandbytes is installed."""

import pytest
from launching import launch_script, python_without


def test_the_rest_of_bitsandbytes_stays_itself(tmp_path):
    pytest.importorskip("bitsandbytes")
    source = """
        import pickle, warnings
        import bitsandbytes as bnb, torch
        from bitsandbytes.optim.adamw import PagedAdamW8bit
        from helpers import make_params, train
        from leanstep.bnb import optim as ours

        for name, cls in vars(bnb.optim).items():
            if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer):
                assert cls is getattr(ours, name), name
        assert PagedAdamW8bit is ours.PagedAdamW8bit
        assert bnb.optim.optimizer.Optimizer2State.__module__ == "bitsandbytes.optim.optimizer"

        quantized = bnb.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
        assert quantized.weight.dtype == torch.uint8
        embedding = bnb.nn.StableEmbedding(128, 64)
        adapter = torch.nn.Linear(64, 64, bias=False)
        optimizer = bnb.optim.AdamW8bit([embedding.weight, adapter.weight], 0.01, (0.9, 0.999), eps=1e-3)
        quantized(adapter(embedding(torch.arange(8)))).square().sum().backward()
        optimizer.step()
        optimizer.step()
        (group,) = optimizer.param_groups
        assert (group["lr"], group["betas"], group["eps"]) == (0.01, (0.8, 0.9), 1e-5)
        assert optimizer.state[embedding.weight]["exp_avg"].dtype == torch.float32
        assert optimizer.state[adapter.weight]["exp_avg"].element_size() == 1
        assert type(pickle.loads(pickle.dumps(optimizer))) is ours.AdamW8bit
        open("bytes", "w").write(f"{optimizer.memory()['total']:,}")

        class Subclass(bnb.optim.Adam8bit):
            pass

        one_for_each = [Subclass([param]) for param in make_params([(64, 64)] * 3)]
        for optimizer in one_for_each * 2:
            train(optimizer, 1)

        with warnings.catch_warnings(record=True) as caught:
            bnb.optim.AdamW([{"params": make_params(), "eps": 1e-3}])
        assert "--set eps has no effect" in str(caught[0].message)
    """
    first, second = launch_script(tmp_path, source, "--set", "betas=0.8,0.9", "--set", "eps=1e-5")
    assert first.startswith("replaced bitsandbytes.optim.AdamW8bit with leanstep.bnb.optim.AdamW8")
    assert f": {(tmp_path / 'bytes').read_text()} bytes of state" in first
    assert second.startswith("replaced bitsandbytes.optim.Adam8bit")
    assert second.endswith("for 12,288 parameters")


def test_without_bitsandbytes_only_its_optimizers_are_there(tmp_path):
    """torchao is absent too, and a run that it began resumes."""
    pytest.importorskip("peft")
    pytest.importorskip("torchao")
    from tiny_training import deviation, train

    train(tmp_path / "theirs", "adamw_torch_4bit")
    source = """
        import importlib.util, pytest
        import bitsandbytes as bnb
        from bitsandbytes.optim.lion import Lion8bit
        from helpers import make_params, train
        from leanstep.bnb import optim as ours

        assert bnb.optim.AdamW8bit is ours.AdamW8bit and Lion8bit is ours.Lion8bit
        train(Lion8bit(make_params()), 1)
        with pytest.raises(AttributeError, match="For nn, run: pip install bitsandbytes"):
            bnb.nn
        with pytest.raises(ImportError):
            import bitsandbytes.functional

        import accelerate, peft, transformers
        import tiny_training

        assert importlib.util.find_spec("bitsandbytes") is None
        assert not transformers.utils.is_bitsandbytes_available()
        assert not accelerate.utils.is_bnb_available()
        assert not peft.import_utils.is_bnb_available()
        model = peft.get_peft_model(tiny_training.tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
        adapted = tiny_training.train("adapted", "paged_adamw_8bit", model=model)
        resumed = tiny_training.train("resumed", "adamw_torch_4bit", f"theirs/{tiny_training.MIDDLE}")
        for optimizer in (adapted, resumed):
            assert {int(state["step"]) for state in optimizer.state.values()} == {tiny_training.STEPS}
    """
    python = python_without(("bitsandbytes", "torchao"), tmp_path / "environment")
    lines = launch_script(tmp_path, source, python=python)
    assert [line.partition(":")[0] for line in lines] == [
        "replaced bitsandbytes.optim.Lion8bit with leanstep.bnb.optim.Lion8bit",
        "replaced optim=paged_adamw_8bit with leanstep.bnb.optim.AdamW",
        "replaced optim=adamw_torch_4bit with leanstep.AdamW",
    ]
    assert deviation(tmp_path / "resumed", tmp_path / "theirs") < 0.3
