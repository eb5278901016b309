"""The script that runs everything on a GPU."""

import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def verdict(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import verdict

    return verdict


@pytest.mark.skipif(sys.platform == "win32", reason="stops a job's process group")
def test_it_goes_on_after_a_failure_and_writes_each_result_as_it_comes(verdict, tmp_path, monkeypatch):
    def python(name, code, seconds=60):
        return verdict.Job(name, [sys.executable, "-c", code, tmp_path / "out" / "summary.md"], seconds)

    jobs = [
        python("fails", "print('so far'); raise SystemExit(3)"),
        python("hangs", "import time; time.sleep(60)", 0.5),
        verdict.Job("absent", [], 1, "a peer"),
        python("reads", "import sys; print(open(sys.argv[1]).read())"),
    ]
    monkeypatch.setattr(verdict, "jobs", lambda *_: jobs)
    monkeypatch.setattr(sys, "argv", ["verdict.py", str(tmp_path / "out"), "--device", "cpu"])
    with pytest.raises(SystemExit, match="True"):
        verdict.main()
    logs = {path.stem: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert logs["fails"] == "so far\n" and "| reads | passed" in logs["summary"]
    for row in ("fails | FAILED with status 3", "hangs | FAILED to finish", "absent | skipped: needs a peer"):
        assert row in logs["reads"]


def test_each_target_is_judged_by_its_own_figure(verdict, tmp_path):
    figures = {"of copy": 0.87, "time / torch": 0.4}
    measured = {workload: {"leanstep": figures} for workload in ("llama-fp32", "llama-bf16")}
    (tmp_path / "speed.json").write_text(json.dumps(measured))
    verdicts = [row.split("|")[-2].strip() for row in verdict.targets(tmp_path, judged=True)]
    assert verdicts == ["MISSED", "met", "met", "NOT MEASURED"]
