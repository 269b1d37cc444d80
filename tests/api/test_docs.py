"""The manual's samples run, its links lead somewhere, and its reference is whole.

A page's Python samples run in order and share their names. One that starts with the comment
"# Needs a GPU" is only compiled.
"""

import inspect
import re

import pytest

import xsplit
from xsplit._gate.compare import TOLERANCES, V32_TOLERANCE
from xsplit._planning.choices import _VARIABLES
from xsplit_build import ROOT, support

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def samples(page):
    """Padded, so that a traceback gives the page's own line numbers."""
    text = read(page)
    found = (match for match in FENCED.finditer(text) if match[1] == "python")
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page):
    names = {"__name__": "sample"}
    for sample in samples(page):
        code = compile(sample, str(page), "exec")
        if not sample.lstrip().startswith("# Needs a GPU"):
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", read(page)))
    broken = []
    for path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(target)).lower(), re.MULTILINE)
            if anchor not in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]:
                broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_reference_names_everything_public():
    names = {*xsplit.__all__, *xsplit.compat.__all__, *_VARIABLES}
    for value in (getattr(xsplit, name) for name in xsplit.__all__):
        if inspect.isfunction(value):
            names |= set(inspect.signature(value).parameters)
        elif inspect.isclass(value):
            members = {*vars(value), *vars(value).get("__annotations__", ())}
            names |= {name for name in members if not name.startswith("_")}
    pages = read(ROOT / "docs/api.md") + read(ROOT / "docs/prefixes.md")
    assert not names - set(re.findall(r"\w+", pages))


def test_the_support_matrix_is_current():
    assert read(support.PAGE) == support.current_page(), "run `python -m xsplit_build support`"


def test_the_tolerances_are_the_gates():
    rows = re.findall(r"\| (\S+e-\d) \| (\S+e-\d) \| (\S+e-\d) \|\n", read(ROOT / "docs/gate.md"))
    assert {tuple(map(float, row)) for row in rows} == {*TOLERANCES.values(), V32_TOLERANCE}
