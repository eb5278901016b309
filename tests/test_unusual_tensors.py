"""Only ordinary memory reaches a kernel. Whatever else has values still trains."""

import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    params_of,
    train,
    unchanged,
)
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map

import leanstep

pytestmark = pytest.mark.usefixtures("either_check")


def inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


class Doubled(torch.Tensor):
    """Holds half of its values, so that reading its bytes would be wrong."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.halves = values / 2

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, keywords=None):
        plain = tree_map(lambda x: x.halves * 2 if isinstance(x, cls) else x, arguments)
        result = operation(*plain, **keywords or {})
        if operation._schema.is_mutable and isinstance(arguments[0], cls):
            arguments[0].halves.copy_(result / 2)
            return arguments[0]
        if operation is torch.ops.aten.detach.default:
            (alias := cls(result)).halves = arguments[0].halves
            return alias
        return result


SAME_VALUES = {
    "negative bit": lambda x: torch._neg_view(-x),
    "inference": inference,
    "lazy clone": torch._lazy_clone,
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "transposed": lambda x: x.t().clone(memory_format=torch.contiguous_format).t(),
}


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("role", ["weights", "gradient", "state"])
@pytest.mark.parametrize("name", SAME_VALUES)
def test_other_bytes_for_the_same_values_change_nothing(name, role, backend):
    expected, optimizer = (
        train(leanstep.LAMB(make_params([(64, 80), (9, 9)]), max_grad_norm=1, backend=backend), steps)
        for steps in (4, 2)
    )
    sources = []
    for step in (2, 3):
        give_grads(params := params_of(optimizer), step)
        for k, param in enumerate(params):
            if role == "weights":
                sources.append((source := param.detach().clone(), source.clone()))
                new = optimizer.param_groups[0]["params"][k] = SAME_VALUES[name](source)
                new.grad, optimizer.state[new] = param.grad, optimizer.state.pop(param)
            elif role == "gradient":
                param.grad = SAME_VALUES[name](param.grad)
            else:
                state = optimizer.state[param]
                state.update({k: SAME_VALUES[name](x) for k, x in state.items() if x.dim() and x.is_signed()})
        optimizer.step()
    optimizer.state_dict()
    assert_same_run(optimizer, expected)
    assert all(torch.equal(*pair) for pair in sources)


@pytest.mark.parametrize("role", ["weights", "gradient"])
def test_a_bit_that_is_set_on_the_same_memory_is_noticed(role):
    runs = [train(leanstep.SGD(make_params(), 0.1), 2) for _ in range(2)]
    for optimizer, negate in zip(runs, (torch._neg_view, torch.neg), strict=True):
        tensor = params_of(optimizer)[0] if role == "weights" else params_of(optimizer)[0].grad
        tensor.data = negate(tensor.data)
        optimizer.step()
    assert_same_run(*runs)


def test_conjugate_bits():
    runs = []
    for conjugate in (torch.conj, torch.conj_physical):
        param = conjugate(torch.randn(70, 70, dtype=torch.complex64, generator=torch.manual_seed(0)))
        runs.append(leanstep.AdamW([param]))
        for _ in range(2):
            param.grad = conjugate(torch.randn(70, 70, dtype=torch.complex64))
            runs[-1].step()
    assert_same_run(*runs)


GRADIENTS = {
    "zero": lambda shape: torch._efficientzerotensor(shape),
    "expanded": lambda shape: torch.randn(shape[1]).expand(shape),
    "sliding window": lambda shape: torch.randn(sum(shape)).as_strided(shape, (1, 1)),
    "subclass": lambda shape: Doubled(torch.randn(shape)),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("cls", [leanstep.AdamW, leanstep.SM3])
def test_a_gradient_without_memory_for_each_element_steps_as_its_values(name, cls):
    expected, optimizer = (train(cls(make_params([(64, 80)]), max_grad_norm=9), 2) for _ in range(2))
    grad = params_of(optimizer)[0].grad = GRADIENTS[name]((64, 80))
    params_of(expected)[0].grad = torch.zeros(64, 80).add_(grad)
    optimizer.step(), expected.step()
    torch.testing.assert_close(params_of(optimizer), params_of(expected))


def test_autograds_own_zero_gradient_and_zero_state():
    runs = []
    for cls in (leanstep.AdamW, torch.optim.AdamW):
        (weight,) = make_params([(64, 9)])
        optimizer = train(cls([weight]), 1)
        optimizer.state[weight]["exp_avg"] = (
            torch._efficientzerotensor(64, 9) if not runs else torch.zeros(64, 9)
        )
        weight.grad = None
        (torch.ones(8, 9) @ weight.sgn().t()).square().mean().backward()
        optimizer.step()
        runs.append(weight)
    torch.testing.assert_close(*runs)


def shrink(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() // 2)


def free_at_an_offset(tensor):
    tensor.data = SAME_VALUES["offset"](tensor.data)
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("spoil", [shrink, free_at_an_offset])
@pytest.mark.parametrize("role", ["weights", "gradient", "exp_avg", "exp_avg_sq_scale", "step"])
def test_storage_that_was_freed_or_shrunk_is_refused(role, spoil):
    optimizer = train(leanstep.AdamW(params := make_params()), 3)
    before = params[0].detach().clone()
    tensor = {"weights": params[1], "gradient": params[1].grad, **optimizer.state[params[1]]}[role]
    (spoil if tensor.dim() else shrink)(tensor)
    with pytest.raises((RuntimeError, ValueError), match=r"parameter 1 of group 0.*(no memory|with data)"):
        optimizer.step()
    assert_identical(params[0], before)


def fake(shape):
    with FakeTensorMode():
        return torch.ones(shape)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda shape: torch.ones(shape, device="meta"), "no memory"),
        (fake, "no memory"),
        (torch._efficientzerotensor, "ZeroTensor"),
        (lambda shape: torch.ones(200).as_strided(shape, (1, 1)), "overlapping view"),
        (lambda shape: torch.ones(20_000).as_strided(shape, (120, 2)), "overlapping view"),
    ],
)
def test_weights_that_cannot_be_written_are_refused(make, message):
    optimizer = leanstep.AdamW(params := make_params())
    give_grads(params, 0)
    before = clone(params)
    odd = make((64, 80))
    odd.grad = make((64, 80))
    optimizer.add_param_group({"params": [odd]})
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_identical(params, before)


def test_interleaved_axes_that_share_nothing_step():
    memory = torch.zeros(20)
    param = memory.as_strided((3, 2), (2, 3))
    param.grad = torch.ones(3, 2)
    leanstep.SGD([param], lr=1).step()
    assert param.eq(-1).all() and memory.sum() == -6


@pytest.mark.parametrize("cls", [leanstep.SGD, leanstep.Adam])
def test_strided_parameters_that_share_elements_both_act(cls):
    whole = torch.zeros(100, 100)
    params = [torch.nn.Parameter(part) for part in (whole[:, :10], whole[50:, :10], whole.t()[5:15])]
    for param in params:
        param.grad = torch.ones_like(param)
    cls(params, lr=1.0).step()
    torch.testing.assert_close(whole[[0, 60, 60, 0], [0, 0, 7, 12]], torch.tensor([-1.0, -2, -3, -1]))


@pytest.mark.parametrize("cls", [leanstep.AdamW, leanstep.LAMB, leanstep.SM3])
def test_weights_of_a_subclass_step_on_the_torch_back_end_with_quantized_state(cls):
    plain = make_params()
    wrapped = [torch.nn.Parameter(Doubled(param.detach())) for param in plain]
    expected = train(cls(plain, max_grad_norm=1, backend="torch"), 4)
    optimizer = train(cls(wrapped, max_grad_norm=1), 2)
    optimizer.load_state_dict(optimizer.state_dict())
    assert train(optimizer, 2, 2).memory() == expected.memory()
    assert_identical([2 * param.halves for param in wrapped], plain)


def test_a_subclass_that_cannot_be_read_is_refused_with_nothing_changed():
    class Opaque(Doubled):
        @classmethod
        def __torch_dispatch__(cls, operation, *rest):
            raise NotImplementedError(operation)

    optimizer = train(leanstep.AdamW(params := make_params()), 1)
    params[2].grad = Opaque(params[2].grad)
    with unchanged(optimizer), pytest.raises(RuntimeError, match="Opaque that cannot be copied"):
        optimizer.step()


@pytest.mark.parametrize("kind", ["float8", "int8"])
def test_torchaos_weights_train_as_under_torchs_adam(kind):
    torchao = pytest.importorskip("torchao")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    losses = []
    for cls in (leanstep.Adam, torch.optim.Adam):
        torch.manual_seed(0)
        model, inputs = torch.nn.Sequential(torch.nn.Linear(64, 128)), torch.randn(16, 64)
        if kind == "float8":
            config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
            convert_to_float8_training(model, config=config)
        else:
            torchao.quantize_(model, int8_weight_only_quantized_training())
        optimizer = cls(model.parameters(), lr=3e-3)
        for _ in range(10):
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=0.15) and losses[0] < 0.15


@pytest.mark.parametrize("first", ["step", "load", "set_moments"])
def test_state_made_under_inference_mode_goes_on_outside_it(target, first):
    def run(mode):
        optimizer = leanstep.LAMB(make_params(device=target.device), max_grad_norm=1, backend=target.backend)
        params, saved = params_of(optimizer), train(leanstep.LAMB(make_params()), 1).state_dict()
        with mode():
            if first == "load":
                optimizer.load_state_dict(saved)
            if first == "set_moments":
                optimizer.set_moments(params[0], exp_avg_sq=torch.ones(128, 64))
            train(optimizer, 1)
        give_grads(params, 1)
        params[0].grad[0, 0] = torch.nan
        optimizer.step()
        return optimizer

    assert_same_run(optimizer := run(torch.inference_mode), run(torch.no_grad))
    assert optimizer.skipped() == 1
