"""The examples in the docstrings and the manual run."""

import doctest
import re
from operator import attrgetter
from pathlib import Path

import pytest

import leanstep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITHOUT_EXAMPLES = {"Adam", "AnalysisAdam", "Optimizer", "analysis", "rule", "testing"}
INSIDE = {"rule.rule", "testing.check_optimizer"}


@pytest.mark.parametrize("name", sorted(set(leanstep.__all__) - WITHOUT_EXAMPLES | INSIDE))
def test_docstrings(name):
    test = doctest.DocTestParser().get_doctest(attrgetter(name)(leanstep).__doc__, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)
    names.clear()  # torch hides a parameter's hooks from the garbage collector, and a hook may hold these
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
