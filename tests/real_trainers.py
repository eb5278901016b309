"""Train, save and resume with the trainers' own commands. `.ci/trainers` installs them and runs this file."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tiny_training import END, MIDDLE, RATE, STEPS, saved_optimizer, tiny_model

PROGRAMS = Path(sys.executable).parent
SCRIPT = Path(__file__).with_name("tiny_training.py")
LAUNCHER = ["leanstep", "run", "--"]
ENVIRONMENT = {
    "PATH": os.pathsep.join([str(PROGRAMS), os.environ["PATH"]]),
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
PLUGIN = {"plugins": ["leanstep.integrations.axolotl.LeanstepPlugin"]}
AXOLOTL_LORA = {
    "adapter": "lora",
    "lora_r": 64,
    "lora_alpha": 8,
    "lora_target_linear": True,
    **dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"], False),  # they need a GPU
}
SCHEDULE = {"max_steps": STEPS, "save_steps": 2, "learning_rate": RATE, "weight_decay": 0.05}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """A working directory with `model/` and `data/train.jsonl`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    words = ["<unk>", "<s>", "</s>", "<pad>", *map(str, range(96))]
    vocabulary = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>")
    splitter = tokenizers.Tokenizer(vocabulary)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.save_pretrained("model")
    tiny_model().save_pretrained("model")
    rows = [{"text": " ".join(map(str, row))} for row in torch.randint(96, (32, 12)).tolist()]
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(*command):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def weights(checkpoint):
    (file,) = checkpoint.glob("*model.safetensors")
    return load_file(file)


def assert_ours(checkpoint, bits):
    saved = saved_optimizer(checkpoint)
    groups = saved["param_groups"]
    assert all("leanstep_format" in group and group["state_bits"] == bits for group in groups)
    assert groups[0]["initial_lr"] == RATE
    assert groups[0]["weight_decay"] == 0.05
    assert {int(state["step"]) for state in saved["state"].values()} == {STEPS}


def assert_trains_and_resumes(start, bits=8, lines=1):
    """`start(folder, checkpoint)` runs a trainer, and returns its output."""
    first = Path("first")
    second = Path("second")
    for output in (start(first, None), start(second, first / MIDDLE)):
        assert output.count("leanstep run: replaced") == output.count("leanstep run:") == lines, output
    assert_ours(first / END, bits)
    assert_ours(second / END, bits)
    assert not (second / MIDDLE).exists()
    torch.testing.assert_close(weights(second / END), weights(first / END), rtol=0, atol=0)
    earlier = weights(first / MIDDLE)
    assert any(not torch.equal(earlier[name], value) for name, value in weights(first / END).items())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("starter", ["torchrun", "accelerate"])
def test_two_ranks(starter):
    def start(folder, checkpoint):
        ranks = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        if starter == "accelerate":
            # Without a GPU, --multi_gpu is the one way to have it start the ranks itself.
            ranks = ["accelerate", "launch", "--multi_gpu", "--num_processes=2"]
            ranks.append(f"--main_process_port={free_port()}")
        return run(*LAUNCHER, *ranks, SCRIPT, folder, "adamw_8bit", *filter(None, [checkpoint]))

    assert_trains_and_resumes(start)
    assert len(list(Path("first", END).glob("rng_state_*.pth"))) == 2


def write_config(config):
    Path("config.yaml").write_text(yaml.safe_dump({k: v for k, v in config.items() if v is not None}))
    return "config.yaml"


def places(folder, checkpoint):
    return {"output_dir": str(folder), "resume_from_checkpoint": checkpoint and str(checkpoint)}


@pytest.mark.parametrize(
    "changes",
    [{}, {"use_peft": True}, {"use_peft": True, "load_in_4bit": True, "optim": "paged_adamw_8bit"}],
    ids=["full", "lora", "qlora"],
)
def test_trl_sft(changes):
    def start(folder, checkpoint):
        config = {
            **SCHEDULE,
            **places(folder, checkpoint),
            "model_name_or_path": "model",
            "dataset_name": "data",
            "optim": "adamw_8bit",
            "per_device_train_batch_size": 2,
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
            **changes,
        }
        return run(*LAUNCHER, "trl", "sft", "--config", write_config(config))

    assert_trains_and_resumes(start)


@pytest.mark.parametrize(
    "changes",
    [{"finetuning_type": "full"}, {"finetuning_type": "lora", "loraplus_lr_ratio": 4}],
    ids=["full", "loraplus"],
)
def test_llamafactory(changes):
    description = {"tiny": {"file_name": "train.jsonl", "columns": {"prompt": "text"}}}
    Path("data/dataset_info.json").write_text(json.dumps(description))

    def start(folder, checkpoint):
        config = {
            **SCHEDULE,
            **places(folder, checkpoint),
            "model_name_or_path": "model",
            "stage": "pt",
            "do_train": True,
            "dataset": "tiny",
            "cutoff_len": 16,
            "optim": "adamw_8bit",
            "per_device_train_batch_size": 2,
            "use_cpu": True,
            "report_to": "none",
            **changes,
        }
        return run(*LAUNCHER, "llamafactory-cli", "train", write_config(config))

    assert_trains_and_resumes(start)


def axolotl_starter(prefix, changes):
    def start(folder, checkpoint):
        config = {
            **SCHEDULE,
            **places(folder, checkpoint),
            "base_model": "model",
            "datasets": [{"path": "data/train.jsonl", "ds_type": "json", "type": "completion"}],
            "dataset_num_proc": 1,
            "sequence_len": 16,
            "micro_batch_size": 2,
            "gradient_accumulation_steps": 1,
            "optimizer": "adamw_bnb_8bit",
            "bf16": False,
            **changes,
        }
        return run(*prefix, "axolotl", "train", write_config(config))

    return start


def test_axolotl_under_the_launcher():
    assert_trains_and_resumes(axolotl_starter(LAUNCHER, {}))


@pytest.mark.parametrize(
    "changes",
    [
        {"leanstep_optimizer": "AdamW"},
        {"optimizer": "adamw_torch", **AXOLOTL_LORA},
        {"embedding_lr_scale": 0.5},
    ],
    ids=["named", "lora", "own-groups"],
)
def test_axolotl_plugin(changes):
    start = axolotl_starter([], {**PLUGIN, "leanstep_options": {"state_bits": 4}, **changes})
    assert_trains_and_resumes(start, bits=4, lines=0)


def test_axolotl_plugin_resumes_from_bitsandbytes():
    axolotl_starter([], {})(Path("theirs"), None)
    assert "leanstep_format" not in saved_optimizer(Path("theirs", MIDDLE))["param_groups"][0]
    axolotl_starter([], PLUGIN)(Path("ours"), Path("theirs", MIDDLE))
    assert_ours(Path("ours", END), 8)
    torch.testing.assert_close(weights(Path("ours", END)), weights(Path("theirs", END)), rtol=0, atol=RATE)
