"""One test for each internal of torch, CPython and Numba that we rely on. A failure names what changed."""

import copy
import ctypes
import gc
import pickle
import signal
import sys
import threading
import typing
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import leanstep
from leanstep._compat import callers, dispatch, grad_scaler, signals, step_hooks, tensor_memory, torch_private

pytestmark = pytest.mark.filterwarnings("error:leanstep does not know")
CLIP_FUNCTIONS = "clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"


def unguarded(match):
    return pytest.warns(RuntimeWarning, match=f"leanstep does not know.*{match}")


def weight():
    param = nn.Parameter(torch.ones(4))
    param.grad = torch.ones(4)
    return param


def call_as(module_name, source, **names):
    """Call the one function in `source` as if this loaded module had defined it."""
    defined = {}
    exec(source, vars(sys.modules[module_name]), defined)
    return defined.popitem()[1](**names)


# Tensors


def test_version_counts_writes_to_a_tensor_and_its_views_but_not_through_its_address():
    tensor = torch.zeros(4)
    before = torch_private.write_count(tensor)
    tensor.sum()
    tensor.numpy()[0] = 1
    assert torch_private.write_count(tensor) == before
    tensor.add_(1)
    tensor[1:].zero_()
    assert torch_private.write_count(tensor) == before + 2


def test_is_zerotensor_finds_the_gradient_that_has_no_memory():
    param = weight()
    (grad,) = torch.autograd.grad(param.sgn().sum(), param)
    assert torch_private.is_zero_tensor(grad) and grad.data_ptr() == 0
    assert not torch_private.is_zero_tensor(torch.zeros(4))


def test_fake_tensor_is_recognized_although_it_reports_a_real_device():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
    assert fake.device.type == "cpu" and torch_private.is_fake(fake)
    assert not torch_private.is_fake(weight())


def test_torch_dispatch_is_inherited_unless_a_subclass_handles_operations():
    class Tagged(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **keywords):
            raise NotImplementedError

    plain = torch.ones(4), weight(), torch.ones(4).as_subclass(Tagged)
    assert not any(map(torch_private.is_wrapper, plain))
    assert torch_private.is_wrapper(torch.Tensor._make_wrapper_subclass(Wrapper, (4,)))


def test_values_of_an_uncoalesced_tensor_are_read_without_a_copy():
    values = torch.tensor([1.0, 2.0])
    found = torch_private.sparse_values(torch.sparse_coo_tensor([[1, 1]], values, check_invariants=True))
    assert found.tolist() == [1, 2] and found.data_ptr() == values.data_ptr()


def test_indices_of_an_uncoalesced_tensor_are_read_as_they_are():
    tensor = torch.sparse_coo_tensor([[2, 1, 1]], torch.ones(3), check_invariants=True)
    assert torch_private.sparse_indices(tensor).tolist() == [[2, 1, 1]]


@pytest.mark.parametrize("before", [False, True])
def test_no_grad_puts_the_mode_back(before):
    with torch.set_grad_enabled(before):
        with pytest.raises(KeyError), torch_private.NoGrad():
            assert not torch.is_grad_enabled()
            raise KeyError
        assert torch.is_grad_enabled() == before


def test_foreach_add_takes_one_scalar_or_one_for_each_tensor_and_keeps_64_bits():
    whole = torch.zeros(2, dtype=torch.int64)
    torch_private.add_to_each(list(whole.split(1)), [2**60 + 1, -3])
    torch_private.add_to_each(list(whole.split(1)), 1)
    assert whole.tolist() == [2**60 + 2, -2]


@pytest.mark.gpu
def test_foreach_add_passes_scalars_as_arguments_that_a_cuda_graph_records():
    whole = torch.zeros(2, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch_private.add_to_each(list(whole.split(1)), [2**60 + 1, 3])
    torch_private.add_to_each(list(torch.zeros_like(whole).split(1)), [5, 7])
    graph.replay()
    assert whole.tolist() == [2**60 + 1, 3]


@pytest.mark.parametrize(
    "make", [torch.ones, lambda size: torch.frombuffer(np.ones(size), dtype=torch.double)]
)
def test_weakref_callbacks_run_before_a_tensors_storage_is_freed(make):
    tensor = make(4)
    storage = weakref.ref(tensor.untyped_storage())
    kept = []
    dtype = tensor.dtype
    watch = weakref.ref(tensor, lambda _: kept.append(torch.empty(0, dtype=dtype).set_(storage()).tolist()))
    del tensor
    assert kept == [[1] * 4] and watch() is None and storage() is None


# Optimizers and GradScaler


def test_params_t_and_state_dict_describe_what_torch_takes_and_returns():
    param = weight()
    forms = [param], [{"params": [param]}], [("name", param)]
    assert len(typing.get_args(torch_private.ParamsT)) == len(forms)
    for params in forms:
        assert type(torch.optim.SGD(params).state_dict()) is typing.get_origin(torch_private.StateDict)


def test_setstate_adds_differentiable_and_no_other_default():
    assert copy.deepcopy(torch.optim.Optimizer([weight()], {})).defaults == {"differentiable": False}


def test_state_dict_hooks_run_in_order_and_a_prepended_one_runs_first():
    optimizer = torch.optim.SGD([weight()])
    optimizer.register_state_dict_post_hook(lambda _, saved: saved.setdefault("order", []).append("user"))
    with optimizer.register_state_dict_post_hook(lambda _, saved: saved.update(order=["ours"]), prepend=True):
        assert optimizer.state_dict()["order"] == ["ours", "user"]
    assert optimizer.state_dict()["order"] == ["user"]


def test_load_state_dict_hooks_surround_the_load_and_a_pre_hook_replaces_the_checkpoint():
    optimizer = torch.optim.SGD([weight()], lr=1, momentum=0.5)
    optimizer.step()
    replacement = torch.optim.SGD([weight()], lr=2).state_dict()
    seen = []

    def note(name, result=None):
        return lambda *_: seen.append((name, optimizer.param_groups[0]["lr"], len(optimizer.state))) or result

    optimizer.register_load_state_dict_pre_hook(note("user"))
    optimizer.register_load_state_dict_post_hook(note("user"))
    optimizer.register_load_state_dict_pre_hook(note("ours", replacement))
    optimizer.register_load_state_dict_post_hook(note("ours"), prepend=True)
    optimizer.load_state_dict({"torch must not read": "this"})
    assert seen == [("user", 1, 1), ("ours", 1, 1), ("ours", 2, 0), ("user", 2, 0)]


def scaled_step(optimizer, factor=1.0):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(optimizer.param_groups[0]["params"][0].sum() * factor).backward()
    scaler.step(optimizer)


def test_grad_scaler_reads_step_supports_amp_scaling_first_and_unscales_if_it_is_false():
    seen = []

    class Recording(torch.optim.SGD):
        @property
        def _step_supports_amp_scaling(self):
            seen.append(param.grad.item())
            return False

    param = nn.Parameter(torch.zeros(1))
    scaled_step(Recording([param], lr=1))
    assert seen == [2**16] and param.item() == -1


@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_grad_scaler_sets_found_inf_during_a_fused_step(factor):
    optimizer = torch.optim.Adam([weight()], fused=True)
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append(torch_private.scaler_overflow(optimizer).item()))
    scaled_step(optimizer, factor)
    assert seen == [factor > 1] and torch_private.scaler_overflow(optimizer) is None


# Step hooks


def test_a_step_is_labelled_for_the_profiler_only_while_one_runs():
    optimizer = leanstep.SGD([weight()])
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 1
    with mock.patch.object(torch.autograd.profiler, "record_function") as label:
        optimizer.step()
    label.assert_not_called()


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_each_kind_of_step_hook_runs_once_from_when_it_is_registered(when, is_global):
    optimizer = leanstep.SGD([param := weight()], lr=1)
    optimizer.step()
    seen = []
    if is_global:
        register = getattr(sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{when}_hook")
    else:
        register = getattr(optimizer, f"register_step_{when}_hook")
    with register(lambda _, arguments, keywords: seen.append((param[0].item(), list(keywords)))):
        assert optimizer.step(closure=lambda: 5) == 5
    optimizer.step()
    assert seen == [(0 if when == "pre" else -1, ["closure"])]


def test_hooks_that_torch_keeps_elsewhere_are_taken_to_exist(monkeypatch):
    optimizer = leanstep.SGD([weight()])
    assert not step_hooks.has_step_hooks(optimizer)
    monkeypatch.delattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_post_hooks")
    assert step_hooks.has_step_hooks(optimizer)


# Backward


def test_current_graph_task_id_is_shared_within_a_backward_pass_and_new_for_the_next():
    params = weight(), weight()
    seen = []
    for param in params:
        param.register_post_accumulate_grad_hook(lambda _: seen.append(torch_private.current_backward_pass()))
    for _ in range(2):
        sum(params).sum().backward()
    assert seen[0] == seen[1] != seen[2] == seen[3]


def test_queue_callback_runs_after_the_last_gradient_and_before_backward_returns():
    params = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    seen = []

    def record():
        seen.append([param.grad is not None for param in params])

    for param in params:
        param.register_post_accumulate_grad_hook(lambda _: torch_private.call_after_backward(record))
    sum(params).sum().backward()
    assert seen == [[True, True]] * 2


def test_hooks_dict_ref_lists_hooks_in_the_order_in_which_they_run():
    param = weight()
    seen = []
    first = param.register_post_accumulate_grad_hook(lambda _: seen.append("first"))
    second = param.register_post_accumulate_grad_hook(lambda _: seen.append("second"))
    param.sum().backward()
    assert seen == ["first", "second"]
    assert torch_private.is_last_hook(second) and not torch_private.is_last_hook(first)
    second.remove()
    assert torch_private.is_last_hook(first)


@pytest.mark.filterwarnings("error")
def test_unserializable_hook_is_dropped_from_a_pickle_without_a_warning():
    tensor = torch.ones(4, requires_grad=True)
    tensor.register_hook(torch_private.unserializable_hook(lambda grad: None))
    assert pickle.loads(pickle.dumps(tensor)).equal(tensor)


def test_the_garbage_collector_frees_a_cycle_through_a_tensors_hook():
    param = weight()
    param.register_hook(lambda grad, cycle=param: None)
    reference = weakref.ref(param)
    del param
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("name", CLIP_FUNCTIONS)
def test_the_closure_cell_of_a_clip_function_holds_what_it_calls(name, monkeypatch):
    function = getattr(nn.utils, name)
    monkeypatch.setattr(*torch_private.wrapped_function_slot(function), lambda parameters: parameters)
    assert function("replaced") == "replaced"


@pytest.mark.parametrize("name", CLIP_FUNCTIONS)
def test_a_clip_function_without_the_cell_warns_and_is_guarded_in_its_module(name, monkeypatch):
    gc.collect()  # an earlier test's handle would keep the guards installed
    monkeypatch.setattr(nn.utils, name, original := lambda parameters: None)
    param = weight()
    with unguarded(f"{name} that was imported by name"):
        handle = leanstep.SGD([param]).step_in_backward()
    with handle, pytest.raises(RuntimeError, match="step_in_backward"):
        param.sum().backward()
        getattr(nn.utils, name)([param])
    assert getattr(nn.utils, name) is original


def test_a_missing_unscale_warns(monkeypatch):
    gc.collect()
    monkeypatch.delattr(torch.amp.GradScaler, "unscale_")
    with unguarded("GradScaler.unscale_"):
        leanstep.SGD([weight()]).step_in_backward().remove()


# Distributed training


@pytest.fixture
def mesh():
    """A process group of one rank."""
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one rank has nothing to shard
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp_flattened_marks_the_parameters_of_fsdp1(mesh, use_orig_params):
    model = fsdp1(nn.Linear(2, 2), use_orig_params=use_orig_params)
    assert {torch_private.is_flat_shard(param) for param in model.parameters()} == {True}
    assert not torch_private.is_flat_shard(weight())


def test_fsdp1_without_the_name_of_its_mark_warns(mesh, monkeypatch):
    (param,) = fsdp1(nn.Linear(2, 2)).parameters()
    monkeypatch.delattr("torch.distributed.fsdp._common_utils.FSDP_FLATTENED")
    with unguarded("FSDP1"):
        assert torch_private.is_flat_shard(param)


def test_module_wrappers_add_these_words_to_a_parameters_name(mesh):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = fsdp1(nn.Linear(2, 2, bias=False), use_orig_params=True)
    model = nn.Sequential(torch.compile(checkpoint_wrapper(layer), backend="eager"))
    assert list(dict(model.named_parameters())) == [".".join(["0", *torch_private.MODULE_WRAPPERS, "weight"])]


def test_wait_turns_the_result_of_a_collective_into_a_plain_tensor(mesh):
    from torch.distributed._functional_collectives import all_reduce

    pending = all_reduce(torch.ones(4), "sum", mesh)
    shard = torch_private.wait_for_shard(pending)
    assert torch_private.is_wrapper(pending) and type(shard) is torch.Tensor and shard.tolist() == [1] * 4
    assert torch_private.wait_for_shard(shard) is shard


def test_dim_is_the_axis_that_a_placement_splits_and_an_unknown_placement_is_refused(mesh):
    from torch.distributed.tensor import placement_types as kinds

    known = kinds.Shard(0), kinds._StridedShard(1, split_factor=2), kinds.Replicate(), kinds.Partial()
    assert list(map(torch_private.split_axis, known)) == [0, 1, None, None]

    class Ragged(kinds.Placement):
        pass

    with pytest.raises(RuntimeError, match="which axis the placement"):
        torch_private.split_axis(Ragged())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_zero_is_found_among_the_callers_with_its_process_group(mesh):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Recording(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.partition = torch_private.enclosing_partition()

    params = [weight(), weight()]
    group = dist.new_group([0])
    partition = ZeroRedundancyOptimizer(params, Recording, process_group=group).optim.partition
    assert partition.group is group and partition.first_param is params[0]
    assert Recording(params).partition is None
    with unguarded("ZeroRedundancyOptimizer"):
        source = "def build(self, find): return find()"
        call_as(ZeroRedundancyOptimizer.__module__, source, self=0, find=torch_private.enclosing_partition)


# transformers


def test_trainer_has_the_local_variables_that_we_read(tmp_path):
    transformers = pytest.importorskip("transformers")
    from leanstep.bnb.optim.trainer import follow_embedding_rule

    class Recording(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__(params, lr)
            self.variables = callers.caller_variables("transformers.trainer", "create_optimizer")

    model = nn.Linear(2, 2)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, arguments, optimizer_cls_and_kwargs=(Recording, {"lr": 1}))
    variables = trainer.create_optimizer().variables
    names = "self", "opt_model", "optimizer_cls", "optimizer_kwargs"
    assert [variables[name] for name in names] == [trainer, model, Recording, {"lr": 1}]
    with unguarded("embeddings"):
        call_as("transformers.trainer", "def create_optimizer(build): build()", build=follow_embedding_rule)


# The CUDA runtime. tests/test_offload.py runs the same functions on a simulated one.


@pytest.mark.gpu
def test_cudart_pins_and_unpins_pages_and_a_failure_does_not_reach_the_next_launch():
    torch.cuda.init()
    tensor = torch.zeros(1 << 20, dtype=torch.uint8)
    assert torch_private.pin_pages(tensor.data_ptr(), tensor.nbytes) is None
    assert tensor.is_pinned()
    assert torch_private.unpin_pages(tensor.data_ptr()) is None
    assert torch_private.unpin_pages(tensor.data_ptr())  # the pages are no longer pinned
    assert torch.ones(2, device="cuda").sum().item() == 2


# CPython


def test_signals_c_functions_share_their_handlers_with_the_public_ones():
    assert signals.set_handler is not signal.signal, "_signal is gone, so each step is a little slower"
    caught = {}
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        assert not callable(signals.get_handler(signal.SIGTERM))
        signals.set_handler(signal.SIGTERM, caught.setdefault)
        assert signals.get_handler(signal.SIGTERM) == signal.getsignal(signal.SIGTERM) == caught.setdefault
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert list(caught) == [signal.SIGTERM]


@pytest.fixture
def digest():
    pytest.importorskip("numba")
    from leanstep._compat import tensor_digest

    return tensor_digest


def test_the_memory_of_a_tensor_holds_its_facts_in_the_known_places():
    assert tensor_memory.find_places() is not None


@pytest.mark.parametrize(
    "name", ["IMPL", "STORAGE", "COUNTER", "DATA", "DELETER", "NBYTES", "WRITES", "SIZES", "KIND", "KEYS"]
)
def test_a_fact_that_has_moved_turns_the_digest_off(name, monkeypatch):
    monkeypatch.setattr(tensor_memory, name, getattr(tensor_memory, name) - 1)
    assert tensor_memory.find_places() is None


def test_pylist_getitem_and_pydict_next_give_the_addresses_of_objects():
    word = ctypes.c_int64
    get_item = ctypes.PYFUNCTYPE(word, word, word)(("PyList_GetItem", ctypes.pythonapi))
    pointers = [ctypes.POINTER(word)] * 3
    next_item = ctypes.PYFUNCTYPE(ctypes.c_int32, word, *pointers)(("PyDict_Next", ctypes.pythonapi))
    items = [object(), object()]
    state = dict([items])
    assert get_item(id(items), 1) == id(items[1])
    position, key, value = word(), word(), word()
    assert next_item(id(state), position, key, value) and [key.value, value.value] == list(map(id, items))
    assert not next_item(id(state), position, key, value)


def test_pyfloat_asdouble_reads_a_float_at_its_address():
    as_double = ctypes.PYFUNCTYPE(ctypes.c_double, ctypes.c_int64)(("PyFloat_AsDouble", ctypes.pythonapi))
    number = 0.25
    assert as_double(id(number)) == number


def test_the_tensor_digest_is_available_and_does_not_leave_the_work_to_python(digest):
    assert digest._load() is not None


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs OpenMP"
)
def test_gomp_parallel_runs_a_function_on_each_thread():
    from leanstep.llvm import threads

    assert threads._openmp is not None
    seen = set()
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda job: seen.add((job, threading.get_ident())))
    threads.run(SimpleNamespace(address=ctypes.cast(function, ctypes.c_void_p).value), 7, 2)
    assert [job for job, _ in seen] == [7, 7]


# Numba and llvmlite


@pytest.fixture
def llvm(tmp_path, monkeypatch):
    """Our two modules over LLVM, with an empty kernel cache."""
    numba = pytest.importorskip("numba")
    from leanstep.llvm import jit, vectors

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return jit, vectors


def run_kernel(kernel, *numbers):
    job = np.array(numbers, np.int64)
    kernel.ctypes(job.ctypes.data)
    return job.tolist()


def test_numbas_magic_tuple_lists_the_features_of_the_cpu(llvm):
    from llvmlite import binding

    jit, _ = llvm
    enabled = {feature for feature in jit._FEATURES if feature.startswith("+")}
    assert enabled and enabled <= set(binding.get_host_cpu_features().flatten().split(","))


def test_an_intrinsic_with_get_dummy_value_makes_a_c_function(llvm):
    jit, _ = llvm
    assert run_kernel(jit.compile_function(lambda job: job.store(1, job.load(0) + 1), "add"), 4, 0) == [4, 5]


def test_llvmlite_passes_on_attributes_that_it_has_no_name_for(llvm):
    jit, vectors = llvm
    functions = []
    jit.compile_function(lambda job: functions.append(vectors.builder.get().function), "attributes")
    assert '"prefer-vector-width"="512"' in str(functions[0])
    assert '"min-legal-vector-width"="512"' in str(functions[0])


def test_numbas_cache_tells_functions_apart_by_qualname(llvm):
    jit, vectors = llvm
    emitted = []

    def storing(number):
        def emit(job):
            emitted.append(number)
            job.store(0, vectors.constant(number, vectors.I64))

        return jit.compile_function(emit, "store", number)

    assert [run_kernel(storing(number), 0) for number in (1, 2, 1)] == [[1], [2], [1]]
    assert emitted == [1, 2]


def test_an_operations_schema_says_what_it_writes_views_and_reshapes():
    aten = torch.ops.aten
    a, b = torch.ones(2, 2), torch.ones(2, 2)

    def call(op, *args, **kwargs):
        return dispatch.Call(op, args, kwargs)

    assert [id(x) for x in call(aten.add_.Tensor, a, b).written()] == [id(a)]
    assert [id(x) for x in call(aten.mul.out, a, a, out=b).written()] == [id(b)]
    assert call(aten._foreach_mul_.Scalar, [a], 2).name == "mul_"
    assert call(aten.t.default, a).is_view and call(aten.t_.default, a).is_opaque
    assert call(aten.reshape.default, a, [4]).decomposed().shape == (4,)
    assert call(aten.mm.default, a, b).decomposed() is NotImplemented
    assert hasattr(aten, dispatch.UNSCALE)


def test_a_wrapper_subclass_gets_every_operation_and_has_no_address():
    class Named(dispatch.Virtual):
        @classmethod
        def handle(cls, call):
            raise LookupError(call.name)

    tensor = Named.shaped_like(torch.empty(2, 3, device="meta").t(), torch.device("cpu"))
    assert tensor.stride() == (1, 3)
    with pytest.raises(LookupError, match="sin"):
        tensor.sin()
    with pytest.raises(RuntimeError):
        tensor.data_ptr()


def test_a_gradient_from_autograd_has_no_base():
    params = [nn.Parameter(torch.ones(4)) for _ in range(2)]
    (torch.cat(params) * torch.arange(8)).sum().backward()
    assert not dispatch.is_view(params[1].grad) and dispatch.is_view(torch.ones(4)[:2])


def test_the_graph_task_id_is_negative_outside_backward():
    assert torch_private.current_backward_pass() < 0


def test_torch_says_whether_the_cpu_has_bfloat16_instructions():
    assert torch_private.cpu_multiplies_bfloat16() in (True, False)


def test_the_cache_key_covers_our_sources_and_no_other_package(llvm, tmp_path, monkeypatch):
    jit, _ = llvm
    for name in ("leanstep/llvm/jit.py", "leanstep/ours.py", "neighbour/theirs.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name} ")
    monkeypatch.setattr(jit, "__file__", str(tmp_path / "leanstep/llvm/jit.py"))
    assert jit._sources.__wrapped__().split() == [b"leanstep/llvm/jit.py", b"leanstep/ours.py"]


def test_cgutils_typed_pointers_intrinsic_names_and_loop_metadata_compile(llvm):
    jit, vectors = llvm

    def emit(job):
        table = vectors.Pointer.of([1, 9, 3, 9], vectors.I64)
        scratch = vectors.Pointer.on_stack(vectors.I64, 4)
        with vectors.loop(0, 4, 2) as index:
            job.prefetch(index, 1)
            scratch.store(index, vectors.maximum(job.load(index, 2), table.load(index, 2)))
        job.store(0, scratch.load(0, 4))

    assert run_kernel(jit.compile_function(emit, "largest"), 5, 5, 5, 5) == [5, 9, 5, 9]


def test_grad_scaler_step_has_the_variables_that_take_over_reads():
    answers = []

    class Asking(torch.optim.SGD):
        @property
        def _step_supports_amp_scaling(self):
            answers.append(grad_scaler.take_over(self))
            return False

    param = torch.nn.Parameter(torch.zeros(3))
    optimizer = Asking([param], 1)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert answers == [True] and param.tolist() == [-1] * 3
