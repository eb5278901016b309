"""The scenarios of ranks.py, on two, three and four gloo processes over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux"
)


def run_ranks(suite, size, folder):
    script, logs = (
        Path(__file__).with_name("ranks.py"),
        [folder / f"{suite}-{rank}.log" for rank in range(size)],
    )
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as out, log.with_suffix(".err").open("w") as err:
                command = [sys.executable, script, suite, str(size), str(rank), folder]
                ranks.append(subprocess.Popen(command, stdout=out, stderr=err, env=environment))
        for process, log in zip(ranks, logs, strict=True):
            assert process.wait(timeout=400) == 0, log.with_suffix(".err").read_text()[-3000:]
    finally:
        for process in ranks:
            process.kill()
    for log in logs:
        results = json.loads(log.read_text().splitlines()[-1])
        assert results and not any(results.values()), "\n".join(
            f"{name}: {x}" for name, x in results.items() if x
        )


def test_two_ranks_and_their_checkpoints_on_three(tmp_path):
    run_ranks("two", 2, tmp_path)
    run_ranks("three", 3, tmp_path)


def test_a_two_by_two_mesh(tmp_path):
    run_ranks("four", 4, tmp_path)
