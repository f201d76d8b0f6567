"""The examples in the README and the docs run, and their links resolve."""

import re
from pathlib import Path

import pytest

import tensorflow_lite_py as tfl

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
EXAMPLES = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NEEDS_TENSORFLOW = "migration.md"  # tests/parity runs it


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if EXAMPLES.search(p.read_text()) and p.name != NEEDS_TENSORFLOW],
    ids=lambda p: p.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLES.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), namespace)


def test_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            path = page.parent / target
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
                ]


def test_the_reference_covers_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    modules = re.findall(r"^::: tensorflow_lite_py\.(\w+)$", text, re.MULTILINE)
    members = re.findall(r"^ +- (\w+)$", text, re.MULTILINE)
    assert sorted(modules + members) == sorted(set(tfl.__all__) - {"__version__"})
