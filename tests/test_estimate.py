"""leanstep.estimate and its command, against what is then allocated."""

import json

import pytest
import torch
from test_grad_bits import Tied, batch
from test_packed_gradients import is_packed

import leanstep
from leanstep import cli

RECIPES = {
    "torch.optim.AdamW": lambda params: torch.optim.AdamW(params),
    "AdamW": lambda params: leanstep.AdamW(params),
    "AdamW, grad_bits=8": lambda params: leanstep.AdamW(params, grad_bits=8),
    "AdamW, grad_bits=8, state_bits=4": lambda params: leanstep.AdamW(params, grad_bits=8, state_bits=4),
}


def build(dtype):
    model = Tied().to(dtype)
    model.block[2].weight.requires_grad_(False)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RECIPES)
def test_it_is_what_gets_allocated(name, dtype):
    with torch.device("meta"):
        estimate = leanstep.estimate(build(dtype))
    model = build(dtype)
    optimizer = RECIPES[name](model.parameters())
    model(batch(0)).backward()
    optimizer.step()
    grads = [p.grad.buffer.memory if is_packed(p) else p.grad for p in model.parameters() if p.requires_grad]
    state = [x for own in optimizer.state.values() for x in own.values()]
    parts = {"weights": model.parameters(), "gradients": grads, "state": state}
    sizes = {part: sum(x.untyped_storage().nbytes() for x in tensors) for part, tensors in parts.items()}
    assert estimate[name] == {**sizes, "total": sum(sizes.values())}
    assert name in str(estimate) and "Activations come on top" in str(estimate)


def test_a_frozen_model_and_bad_input():
    rows = leanstep.estimate(torch.nn.Linear(10, 10).requires_grad_(False)).values()
    assert [row["total"] for row in rows] == [440] * len(rows)
    with pytest.raises(TypeError, match="Pass the model"):
        leanstep.estimate(Tied().parameters())
    with pytest.raises(ValueError, match="lazy layers"):
        leanstep.estimate(torch.nn.LazyLinear(3))


LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def test_the_command_needs_only_a_config(tmp_path, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    cli.main(["estimate", str(tmp_path)])
    output = capsys.readouterr().out
    assert "in bfloat16: 134,515,008 parameters" in output and "1,076.1" in output
    cli.main(["estimate", str(tmp_path / "config.json"), "--dtype", "FP32"])
    assert "2,152.2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "holds no config.json"),
        ("{", "not a valid JSON"),
        (json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "own.Config"}}), "never runs"),
        (json.dumps({**LLAMA, "num_hidden_layers": 10**6}), "the limit is 10,000"),
    ],
    ids=range(4),
)
def test_the_command_names_what_is_wrong(tmp_path, capsys, text, message):
    pytest.importorskip("transformers")
    if text:
        (tmp_path / "config.json").write_text(text)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SystemExit) as stopped:
        cli.main(["estimate", str(tmp_path)])
    assert stopped.value.code == 2 and message in capsys.readouterr().err and not (tmp_path / "ran").exists()
