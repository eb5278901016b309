"""Train, save and resume inside the real frameworks. Each resume equals the unbroken run."""

import importlib

import pytest
import torch
from helpers import assert_identical, assert_same_run, make_params, train
from torch import nn

import leanstep
import leanstep.bnb as bnb

OPTIMIZERS = {
    "AdamW": (leanstep.AdamW, {"lr": 1e-2, "min_quantized_numel": 64}),
    "SM3": (leanstep.SM3, {"lr": 1e-2, "momentum": 0.9, "state_bits": 8, "min_quantized_numel": 64}),
    "FairseqAdam": (leanstep.FairseqAdam, {"lr": 1e-2}),
    "adapter": (bnb.optim.PagedAdamW8bit, {"lr": 1e-2, "percentile_clipping": 5}),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.Linear(128, 1))


@pytest.mark.parametrize(
    ("name", "kind", "route"),
    [("AdamW", kind, route) for kind in ("fp32", "bf16", "lora") for route in ("class", "instance")]
    + [(name, "bf16", "class") for name in list(OPTIMIZERS)[1:]],
)
def test_trainer(name, kind, route, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    cls, options = OPTIMIZERS[name]
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (12, 8))]

    def run(resume=None):
        torch.manual_seed(0)
        sizes = dict(
            vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2
        )
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        model = model.bfloat16() if kind == "bf16" else model
        model = (
            peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if kind == "lora" else model
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        if route == "class":
            choice = {"optimizer_cls_and_kwargs": (cls, options)}
        else:
            choice = {"optimizers": (cls(leanstep.parameter_groups(model), **options), None)}
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **choice)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.optimizer.optimizer

    unbroken = run()
    assert type(unbroken) is cls and {int(state["step"]) for state in unbroken.state.values()} == {6}
    assert_same_run(run(str(tmp_path / "checkpoint-3")), unbroken)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_accelerate(name, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    (cls, options), batches = OPTIMIZERS[name], torch.randn(6, 4, 64)

    def run(first):
        accelerator, model = accelerate.Accelerator(cpu=True), network()
        model, optimizer = accelerator.prepare(model, cls(model.parameters(), **options))
        if first:
            accelerator.load_state(tmp_path)
        for step in range(first, 6):
            accelerator.backward(model(batches[step]).square().mean())
            optimizer.step(), optimizer.zero_grad()
            if step == 2:
                accelerator.save_state(tmp_path)
        return optimizer.optimizer

    assert_same_run(run(0), run(3))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lightning(name, tmp_path):
    lightning = pytest.importorskip("lightning")
    (cls, options), data = OPTIMIZERS[name], torch.utils.data.DataLoader(torch.randn(12, 64), batch_size=4)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            return cls(self.parameters(), **options, offload="disk", offload_dir=tmp_path)

    def run(epochs, resume=None):
        quiet = dict(
            logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
        )
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=1, precision="bf16-mixed", **quiet
        )
        trainer.fit(Module(), data, ckpt_path=resume)
        return trainer

    run(1).save_checkpoint(tmp_path / "middle.ckpt")
    (resumed,), (unbroken,) = run(2, tmp_path / "middle.ckpt").optimizers, run(2).optimizers
    assert_same_run(resumed, unbroken)
    assert resumed.memory()["places"]["disk"] > 8000


@pytest.mark.parametrize(
    ("path", "text", "options"),
    [
        (
            "leanstep.AdamW",
            "{lr: 1e-4, betas: [0.8, 0.9], fused: true, offload: null}",
            dict(lr=1e-4, betas=(0.8, 0.9)),
        ),
        (
            "leanstep.SM3",
            "{lr: 1e-2, momentum: .5, state_bits: 8}",
            dict(lr=0.01, momentum=0.5, state_bits=8),
        ),
        ("leanstep.FairseqAdam", "{adam_eps: 1e-6, amsgrad: no}", dict(adam_eps=1e-6)),
        ("leanstep.bnb.optim.AdamW8bit", "{eps: 1e-6, min_8bit_size: 1e1}", dict(eps=1e-6, min_8bit_size=10)),
    ],
)
def test_a_dotted_path_with_yaml_literals_inside_torch_compile(path, text, options):
    module, _, name = path.rpartition(".")
    cls = getattr(importlib.import_module(module), name)
    built = cls(make_params(), **pytest.importorskip("yaml").safe_load(text))
    built.step = torch.compile(built.step, backend="aot_eager")
    assert_same_run(train(built, 2), train(cls(make_params(), **options), 2))


def test_parameter_groups():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(64, 64), "norm": nn.LayerNorm((2, 8)), "mix": nn.Linear(64, 64)}
    )
    model.update({"head": nn.Linear(64, 64, bias=False), "frozen": nn.Linear(2, 2).requires_grad_(False)})
    model["head"].weight = model["embed"].weight
    names = {param: name for name, param in model.named_parameters()}
    for selector in (nn.Embedding, "Embedding", "head.*"):
        groups = leanstep.parameter_groups(model, "0.1", {selector: "32", "mi?.weight": 16, "embed.*": 8})
        assert [
            ([names[p] for p in g["params"]], g["weight_decay"], g.get("state_bits")) for g in groups
        ] == [
            (["embed.weight"], 0.1, 32),
            (["norm.weight", "norm.bias", "mix.bias"], 0.0, None),
            (["mix.weight"], 0.1, 16),
        ]
    resumed = leanstep.AdamW([{"params": group["params"]} for group in groups])
    resumed.load_state_dict(saved := train(leanstep.AdamW(groups), 1).state_dict())
    assert_identical(resumed.state[model["head"].weight], saved["state"][0])
    with pytest.raises(ValueError, match=r"'lm_head' in state_bits matches no parameter"):
        leanstep.parameter_groups(model, state_bits={"lm_head": 32})
    with pytest.raises(TypeError, match="the model itself"):
        leanstep.parameter_groups(model.parameters())
