"""`leanstep inspect`, and the files that it and `leanstep convert` refuse."""

import gzip
import io
import os
import pickle
import zipfile

import pytest
import torch
from catalog import ENTRIES, SparseAdam
from helpers import SMALL_MODEL, make_params, oracle, params_of, train

import leanstep
from leanstep import bnb
from leanstep.cli import main
from leanstep.integrations.choice import optimizer_classes


@pytest.fixture
def inspect(tmp_path, capsys):
    """From what a file is to hold, to the facts that the command prints and the rows of its table."""

    def run(content, **options):
        torch.save(content, tmp_path / "optimizer.pt", **options)
        main(["inspect", str(tmp_path)])
        head, _, table = capsys.readouterr().out.partition("\n\n")
        facts = {line[:15].strip(): line[15:] for line in head.splitlines()}
        rows = (line.replace(",", "").split() for line in table.splitlines()[1:])
        return facts, {(key, int(bits)): tuple(map(int, counts)) for key, bits, *counts in rows}

    return run


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_our_own(bits, inspect, tmp_path):
    large, odd, small, frozen = make_params([*SMALL_MODEL, (3,)])
    groups = [{"params": [large, odd]}, {"params": [small], "lr": 0.5}]
    optimizer = train(leanstep.AdamW(groups, lr=2e-5, state_bits=bits), 3)
    optimizer.add_param_group({"params": [frozen]})
    small.grad = None
    optimizer.step()
    facts, rows = inspect(optimizer.state_dict())
    total = optimizer.memory()["total"]
    assert facts == {
        "File": str(tmp_path / "optimizer.pt"),
        "Library": "leanstep, format 4, packed",
        "Algorithm": "leanstep.AdamW",
        "Step": "3 to 4",
        "Learning rate": "2e-05 to 0.5",
        "Groups": "3",
        "Tensors": "4, of which 3 have state",
        "State": f"{total:,} bytes, {total / 17033:.2f} for each of 17,033 parameters",
    }
    assert rows == {
        **{(key, bits): (2, 16969, 0) for key in ("exp_avg", "exp_avg_sq")},
        **{(key, 32): (1, 64, 0) for key in ("exp_avg", "exp_avg_sq")},
    }


@pytest.mark.parametrize("name", optimizer_classes(leanstep))
def test_every_class_is_recognized(name, inspect):
    cls = SparseAdam if name == "SparseAdam" else getattr(leanstep, name)
    optimizer = train(cls(make_params(), lr=1, backend="torch"), 1)
    facts, _ = inspect(optimizer.state_dict())
    assert facts["Algorithm"] == f"leanstep.{name}"
    assert "Unreadable" not in facts


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "AdEMAMix", "Lion", "SGD", "RMSprop", "Adagrad"])
def test_our_classes_for_bitsandbytes_are_recognized(name, inspect):
    optimizer = train(getattr(bnb.optim, name)(make_params(), lr=0.1, optim_bits=8, backend="torch"), 1)
    assert inspect(optimizer.state_dict())[0]["Algorithm"] == f"leanstep.bnb.optim.{name}"


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop centered", "Adagrad"])
def test_torch(name, inspect):
    optimizer = train(ENTRIES[name].build_reference(make_params()), 2)
    facts, rows = inspect(optimizer.state_dict(), _use_new_zipfile_serialization=False)
    assert facts["Library"].startswith("torch")
    assert facts["Algorithm"] == f"{type(optimizer).__name__}, judging by its keys"
    assert facts["Step"] == ("not recorded" if name == "SGD" else "2")
    assert {bits for _, bits in rows} == {32}


@pytest.mark.parametrize("name", ["Adamax", "NAdam", "Adadelta", "Rprop"])
def test_an_algorithm_that_we_lack_is_not_taken_for_one_of_ours(name, inspect):
    optimizer = train(getattr(torch.optim, name)(make_params()), 1)
    state = optimizer.state[params_of(optimizer)[0]]
    key = next(key for key, value in state.items() if value.dim())
    state[key][0, :3] = torch.inf
    facts, rows = inspect(optimizer.state_dict())
    assert facts["Algorithm"] == "none that leanstep has"
    assert rows[key, 32] == (3, 17033, 3)


@pytest.mark.parametrize("name", ["AdamW", "AdEMAMix", "Lion", "SGD", "RMSprop", "Adagrad"])
def test_bitsandbytes(name, inspect):
    cases = oracle("bnb_main")["cases"] | oracle("bnb_family")["cases"]
    facts, rows = inspect(cases[f"{name}8bit"]["state_dict"])
    assert (facts["Library"], facts["Step"]) == ("bitsandbytes", "12")
    assert facts["Algorithm"].startswith(f"{name},")
    assert 8 in {bits for _, bits in rows}


def test_torchao_and_flashoptim_with_a_block_that_is_not_finite(inspect):
    saved = oracle("flashoptim")["AdamW bf16"]["state_dict"]
    scales = saved["state"][0]["exp_avg::scales"].clone()
    scales.view(torch.float16)[0] = torch.nan
    facts, rows = inspect({**saved, "state": {0: {**saved["state"][0], "exp_avg::scales": scales}}})
    assert (facts["Library"], facts["Step"]) == ("flashoptim", "6")
    assert rows == {("exp_avg", 8): (1, 603, 32), ("exp_avg_sq", 8): (1, 603, 0)}

    optim = pytest.importorskip("torchao.optim")
    with torch.compiler.set_stance("force_eager"):
        optimizer = train(optim.AdamW4bit(make_params([(33, 128)])), 1)
    optimizer.state[params_of(optimizer)[0]]["exp_avg_sq"].scale[-1] = torch.inf
    facts, rows = inspect(optimizer.state_dict())
    assert facts["Library"] == "torchao"
    assert facts["State"].startswith(f"{2 * (4224 // 2 + 33 * 4 + 16 * 4) + 4:,} bytes")
    assert rows == {("exp_avg", 4): (1, 4224, 0), ("exp_avg_sq", 4): (1, 4224, 128)}


def test_state_that_cannot_be_read_is_named(inspect):
    saved = train(leanstep.AdamW(make_params()), 1).state_dict()
    del saved["state"][1]["exp_avg_scale"]
    facts, _ = inspect(saved)
    assert facts["Unreadable"].startswith("1 of the tensors. The state of parameter 1 lacks 'exp_avg_scale'")


def test_a_file_without_checksums(inspect):
    torch.serialization.set_crc32_options(False)
    try:
        facts, _ = inspect(train(torch.optim.AdamW(make_params()), 1).state_dict())
    finally:
        torch.serialization.set_crc32_options(True)
    assert facts["Step"] == "1"


def test_optimizers_beside_a_model(tmp_path, capsys):
    optimizers = [train(cls(make_params()), 1).state_dict() for cls in (leanstep.Lion, torch.optim.Adam)]
    torch.save({"state_dict": {"weight": torch.ones(2)}, "optimizer_states": optimizers}, tmp_path / "a.ckpt")
    main(["inspect", str(tmp_path / "a.ckpt")])
    lines = [line[15:] for line in capsys.readouterr().out.splitlines() if line.startswith(("File", "Algo"))]
    assert lines == [
        f"{tmp_path / 'a.ckpt'}['optimizer_states'][0]",
        "leanstep.Lion",
        f"{tmp_path / 'a.ckpt'}['optimizer_states'][1]",
        "Adam, judging by its keys",
    ]


def saved_bytes(content, **options):
    torch.save(content, stream := io.BytesIO(), **options)
    return stream.getvalue()


def zipped(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("optimizer.pt", data)
    return stream.getvalue()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


GOOD = torch.optim.Adagrad(make_params()).state_dict()
GROUP = GOOD["param_groups"][0]
BAD_FILES = {
    "is empty": b"",
    "is truncated: after its 5,000 bytes": saved_bytes(GOOD)[:5000],
    "is truncated: after its 2 bytes": saved_bytes(GOOD)[:2],
    "is damaged: the checksum of": saved_bytes(GOOD).replace(bytes(9000), bytes(8999) + b"\x01", 1),
    "is damaged or truncated": saved_bytes(GOOD, _use_new_zipfile_serialization=False)[:5000],
    "is compressed": gzip.compress(saved_bytes(GOOD)),
    "is a ZIP archive that torch.save did not write": zipped(saved_bytes(GOOD)),
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is a safetensors file": b"\x02" + bytes(7) + b"{}",
    "was not written by torch.save: it begins with b'{": b'{"global_step": 2}',
    "was not written by torch.save": pickle.dumps({"state": {}, "param_groups": []}),
    "mkdir, which weights_only=True refuses": saved_bytes({**GOOD, "more": MakesAFolder()}),
    "holds a dict with the keys ['weight'], and no optimizer's": saved_bytes({"weight": torch.ones(2)}),
    "holds a Tensor, and no": saved_bytes(torch.ones(2)),
    "are not dicts with lists of 'params'": saved_bytes({**GOOD, "param_groups": [{}]}),
    "parameter 0 is no dict": saved_bytes({**GOOD, "state": {0: 5}}),
    "which none of its groups lists": saved_bytes({**GOOD, "param_groups": [{**GROUP, "params": [0]}]}),
    "Upgrade leanstep": saved_bytes({**GOOD, "param_groups": [{**GROUP, "leanstep_format": 99}]}),
}


@pytest.fixture(params=[["inspect"], ["convert", "out.pt", "--to", "torch"]], ids=lambda words: words[0])
def refusal(request, tmp_path, capsys, monkeypatch):
    """From a path to the message with which each command stops, having written nothing."""
    monkeypatch.chdir(tmp_path)

    def run(path):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(SystemExit) as stopped:
            main([request.param[0], str(path), *request.param[1:]])
        assert stopped.value.code == 2
        assert sorted(tmp_path.rglob("*")) == before
        (line,) = capsys.readouterr().err.splitlines()
        assert str(path) in line
        return line

    return run


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(cause, refusal, tmp_path):
    (tmp_path / "optimizer.pt").write_bytes(BAD_FILES[cause])
    assert cause in refusal("optimizer.pt")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["model.safetensors"], "has no optimizer.pt or optimizer.bin"),
        (["checkpoint-1000/optimizer.pt", "checkpoint-500/optimizer.pt"], "checkpoint-1000."),
        (["global_step5/shard.pt"], "shards of a distributed checkpoint"),
        (["optimizer_0/.metadata"], "shards of a distributed checkpoint"),
        ([], "No such file"),
    ],
)
def test_a_folder_without_the_file(entries, cause, refusal, tmp_path):
    for path in (tmp_path / "run" / entry for entry in entries):
        path.parent.mkdir(parents=True)
        path.touch()
    assert cause in refusal("run")
