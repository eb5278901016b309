"""Under step_in_backward(), each common way to clip, scale or accumulate works or raises."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from helpers import assert_identical, assert_same_run
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_

import leanstep

BATCH = torch.ones(2, 8)


def backward(model):
    (model(BATCH).sum() * 100).backward()


def accelerator(**options):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.Accelerator(cpu=True, **options)


def fabric():
    return pytest.importorskip("lightning").Fabric(accelerator="cpu")


def with_grads(model):
    return [param for param in model.parameters() if param.grad is not None]


def through_accelerate(optimizer):
    accelerator()
    return pytest.importorskip("accelerate").optimizer.AcceleratedOptimizer(optimizer)


WAYS = {
    "norm": lambda model, _: clip_grad_norm_(model.parameters(), 1),
    "norm by keyword": lambda model, _: nn.utils.clip_grad_norm_(parameters=model.weight, max_norm=1),
    "norm of those with gradients": lambda model, _: clip_grad_norm_(with_grads(model), 1),
    "a given norm": lambda model, _: clip_grads_with_norm_(model.parameters(), 1, torch.tensor(9.0)),
    "value": lambda model, _: clip_grad_value_(model.parameters(), 1),
    "Accelerate's norm": lambda model, _: accelerator().clip_grad_norm_(model.parameters(), max_norm=1),
    "Accelerate's value": lambda model, _: accelerator().clip_grad_value_(model.parameters(), 1),
    "Fabric's norm": lambda model, optimizer: fabric().clip_gradients(model, optimizer, max_norm=1),
    "Fabric's value": lambda model, optimizer: fabric().clip_gradients(model, optimizer, clip_val=1),
    "unscale_": lambda _, optimizer: torch.amp.GradScaler("cpu").unscale_(optimizer),
}


@pytest.mark.parametrize("way", WAYS)
def test_clipping_and_unscaling_raise_until_the_handle_is_removed(way):
    pytest.importorskip("accelerate")
    model, other = nn.Linear(8, 8), nn.Linear(8, 8)
    optimizer = leanstep.SGD(model.parameters())
    with optimizer.step_in_backward():
        backward(model), backward(other)
        with pytest.raises(RuntimeError, match="step_in_backward"):
            WAYS[way](model, optimizer)
        clip_grad_norm_(other.parameters(), 1)
    assert other.weight.grad.norm() <= 1
    if way != "unscale_":
        backward(model)
        WAYS[way](model, optimizer)
        assert model.weight.grad.abs().max() < 23


def test_a_scaler_raises_through_accelerates_wrapper_unless_it_is_disabled():
    model = nn.Linear(8, 8)
    optimizer = leanstep.SGD(model.parameters())
    wrapper = through_accelerate(optimizer)
    with optimizer.step_in_backward():
        for scaler in (torch.amp.GradScaler("cpu", enabled=False), torch.amp.GradScaler("cpu")):
            scaler.scale(model(BATCH).sum()).backward()
            if not scaler.is_enabled():
                scaler.unscale_(wrapper), scaler.step(wrapper)
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.step(wrapper)


@pytest.mark.parametrize("started_on", ["wrapper", "optimizer"])
def test_accumulation_raises_through_fabrics_wrapper(started_on):
    model = nn.Linear(8, 8)
    optimizer = leanstep.SGD(model.parameters())
    wrapper = fabric().setup_optimizers(optimizer)
    with (wrapper if started_on == "wrapper" else optimizer).step_in_backward():
        backward(model), wrapper.step()
        backward(model), backward(model)
        with pytest.raises(RuntimeError, match="accumulate"):
            wrapper.step()
        with pytest.raises(RuntimeError, match="GradScaler"):
            torch.amp.GradScaler("cpu").step(wrapper) if wrapper._step_supports_amp_scaling else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 1},
        {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"},
        {"accumulate_grad_batches": 2},
    ],
    ids=str,
)
def test_lightning_steps_rightly_or_raises(options):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, in_backward):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.in_backward = nn.Linear(8, 8), in_backward

        def training_step(self, batch, index):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return leanstep.AdamW(self.parameters())

        def on_train_start(self):
            if self.in_backward:
                self.optimizers().step_in_backward()

    def fit(module):
        loader = torch.utils.data.DataLoader([BATCH] * 4)
        quiet = dict(
            logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
        )
        lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options).fit(module, loader)
        return module.layer.weight

    if options:
        with pytest.raises(RuntimeError, match="step_in_backward"):
            fit(Module(True))
    else:
        assert_identical(fit(Module(True)), fit(Module(False)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{"max_grad_norm": 0}, {}, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}], ids=str
)
def test_trainer_steps_rightly_or_raises(options, tmp_path):
    transformers = pytest.importorskip("transformers")

    def fit(in_backward):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1)
        )
        optimizer = leanstep.AdamW(model.parameters())
        if in_backward:
            optimizer.step_in_backward()
        quiet = dict(use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=3, **quiet, **options)
        rows = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}] * 32
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
        return optimizer

    if options == {"max_grad_norm": 0}:
        assert_same_run(fit(True), fit(False))
    else:
        with pytest.raises(RuntimeError, match="step_in_backward"):
            fit(True)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_that_clip_act_also_when_they_come_after_ours(register):
    def clip(tensor):
        if register == "register_hook":
            return tensor.clamp(-1, 1)
        tensor.grad.clamp_(-1, 1)
        return None

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    runs = [(x, leanstep.SGD(x.parameters(), 0.1)) for x in (model, copy.deepcopy(model))]
    with runs[0][1].step_in_backward(0):
        for network, optimizer in runs:
            for param in network.parameters():
                getattr(param, register)(clip)
            backward(network), optimizer.step()
    assert_same_run(runs[0][1], runs[1][1])


def test_a_dropped_model_is_freed_and_torch_is_left_as_it_was():
    gc.collect()
    original = torch.amp.GradScaler.unscale_

    def trial():
        model = nn.Linear(8, 8)
        (optimizer := leanstep.AdamW(model.parameters())).step_in_backward()
        backward(model), optimizer.step(), backward(model)
        assert torch.amp.GradScaler.unscale_ is not original
        return weakref.ref(model.weight), weakref.ref(optimizer)

    references = trial()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert torch.amp.GradScaler.unscale_ is original


@pytest.mark.filterwarnings("error")
def test_a_model_that_lives_keeps_its_dropped_optimizer_stepping_and_can_be_saved():
    model = nn.Linear(8, 8)
    leanstep.SGD(model.parameters(), lr=1).step_in_backward()
    gc.collect()
    before = pickle.loads(pickle.dumps(model)).bias
    backward(model)
    assert_identical(model.bias, before - 200)


def test_a_gan_steps_each_network_in_its_own_backward_pass():
    def train(in_backward, select):
        torch.manual_seed(0)
        generator, critic = nn.Linear(8, 8), nn.Linear(8, 1)
        optimizers = [leanstep.AdamW(network.parameters()) for network in (generator, critic)]
        for optimizer in optimizers if in_backward else ():
            optimizer.step_in_backward()
        for _ in range(3):
            critic(generator(BATCH).detach()).square().mean().backward()
            optimizers[1].step(), optimizers[1].zero_grad()
            critic(generator(BATCH)).mean().backward(inputs=list(generator.parameters()) if select else None)
            optimizers[0].step(), optimizers[0].zero_grad()
        return [*generator.parameters(), *critic.parameters()]

    assert_identical(train(True, True), train(False, True))
    with pytest.raises(RuntimeError, match="step_in_backward"):
        train(True, False)
