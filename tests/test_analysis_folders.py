"""One run's results never pass for another's, and are never lost."""

import copy
import weakref

import pytest
import torch
from helpers import make_params, train
from torch import nn

from leanstep import AnalysisAdam
from leanstep.analysis import folders, observe, report
from leanstep.cli import main

pytestmark = pytest.mark.filterwarnings("error:Two runs share")


def start(folder, name):
    """An optimizer of one parameter with this name, and its observer."""
    model = nn.ParameterDict({name: torch.zeros(300)})
    optimizer = torch.optim.AdamW(model.parameters())
    return optimizer, observe(optimizer, model, folder, every=1)


def finish(folder, name):
    optimizer, observer = start(folder, name)
    with observer:
        train(optimizer, 1)
    return observer


def tabulate(folder, size):
    """An AnalysisAdam that saves at its next step."""
    optimizer = train(AnalysisAdam(params := make_params([(size,)]), savedir=folder), 1)
    optimizer.state[params[0]]["step"].fill_(99)
    return optimizer


def names(folder):
    return list(report(folder).state_bits)


@pytest.mark.parametrize("spelling", ["runs", "./runs/../runs/", "link", "~/runs"])
def test_two_live_observers_are_warned_of_and_kept_apart(spelling, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    first, _ = start(tmp_path / "runs", "generator")
    (tmp_path / "link").symlink_to("runs")
    with pytest.warns(UserWarning, match="a folder of its own"):
        second, _ = start(spelling, "critic")
    train(second, 2)
    train(first, 3)
    assert names("runs") == ["critic"] and "earlier-1" in str(report("runs"))
    assert names("runs/earlier-1") == ["generator"]


def test_the_warning_as_an_error_changes_nothing(tmp_path):
    first = train(start(tmp_path, "first")[0], 1)
    with pytest.raises(UserWarning):
        start(tmp_path, "second")
    train(first, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["drift.pt"]
    assert report(tmp_path).verdict.startswith("By step 2,")


def test_a_removed_or_collected_observer_frees_the_folder(tmp_path):
    removed = finish(tmp_path, "removed")
    train(start(tmp_path, "collected")[0], 1)
    finish(tmp_path, "latest")
    removed.save()
    found = [names(tmp_path / folder) for folder in ("earlier-1", "earlier-2", ".")]
    assert found == [["removed"], ["collected"], ["latest"]]


@pytest.mark.parametrize("old", ["observer", "tables"])
@pytest.mark.parametrize("new", ["observer", "tables"])
def test_an_old_run_is_set_aside_before_the_new_one_saves(old, new, tmp_path):
    finish(tmp_path, "old") if old == "observer" else train(tabulate(tmp_path, 9000), 1)
    verdict = report(tmp_path).verdict
    start(tmp_path, "new") if new == "observer" else tabulate(tmp_path, 9001)
    with pytest.raises(ValueError, match=r"holds no drift\.pt.*earlier-1"):
        report(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["earlier-1"]
    assert report(tmp_path / "earlier-1").verdict == verdict


def test_other_files_stay_and_a_refused_call_moves_nothing(tmp_path):
    finish(tmp_path, "old")
    with pytest.raises(ValueError, match="lr"):
        AnalysisAdam(make_params(), lr=-1, savedir=tmp_path)
    with pytest.raises(ValueError, match="every"):
        observe(torch.optim.Adam(params := make_params()), nn.ParameterList(params), tmp_path, every=0)
    assert names(tmp_path) == ["old"]
    for name in ("word_counts.pkl", "report.html"):
        (tmp_path / name).write_text("mine")
    start(tmp_path, "new")
    assert [path.name for path in (tmp_path / "earlier-1").iterdir()] == ["drift.pt"]


@pytest.mark.parametrize("how", ["constructed", "copied", "assigned"])
def test_two_analysis_adams_keep_their_own_tables(how, tmp_path):
    first = tabulate(tmp_path, 9000)
    with pytest.warns(UserWarning, match="a folder of its own"):
        if how == "copied":
            second = copy.deepcopy(first)
        else:
            second = tabulate(tmp_path if how == "constructed" else None, 9000)
            second.savedir = tmp_path
        train(second, 1, scale=0)
    train(first, 1)
    for optimizer, folder in ((first, tmp_path / "earlier-1"), (second, tmp_path)):
        (state,) = optimizer.state.values()
        assert torch.equal(torch.load(folder / "0_9000_abserr.pkl"), state["abserrors"])


def test_an_observer_and_analysis_adam_share_a_report_only_if_they_start_together(tmp_path):
    optimizer, observer = start(tmp_path, "observed")
    tabulating = train(tabulate(tmp_path, 9000), 1)
    train(optimizer, 1)
    assert names(tmp_path) == ["observed"] and "0_9000" in str(report(tmp_path))
    observer.remove()
    with pytest.warns(UserWarning, match="a folder of its own"):
        finish(tmp_path, "later")
    train(tabulating, 1)
    assert names(tmp_path) == ["later"] and "0_9000" not in str(report(tmp_path))


def test_the_page_moves_with_its_run(tmp_path):
    finish(tmp_path, "old")
    main(["report", str(tmp_path)])
    start(tmp_path, "new")
    assert {path.name for path in (tmp_path / "earlier-1").iterdir()} == {"drift.pt", "report.html"}


@pytest.mark.parametrize("saved_before", [True, False])
def test_runs_of_two_processes_end_up_apart(saved_before, tmp_path, monkeypatch):
    first = train(start(tmp_path, "first")[0], int(saved_before))
    monkeypatch.setattr(folders, "_LIVE", weakref.WeakSet())  # as in another process
    second, _ = start(tmp_path, "second")
    with pytest.warns(UserWarning, match="Two runs share"):
        for _ in range(2):
            train(first, 1)
            train(second, 1)
    train(first, 1)
    assert names(tmp_path) == ["second"] and names(tmp_path / "earlier-1") == ["first"]


def test_a_run_outlasts_a_deleted_file_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    optimizer = train(start("runs", "weight")[0], 1)
    (tmp_path / "runs/drift.pt").unlink()
    monkeypatch.chdir(tmp_path / "runs")
    train(optimizer, 1)
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["drift.pt"]
