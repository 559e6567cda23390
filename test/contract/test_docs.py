"""The manual's examples run, its signatures are the functions', and its links lead somewhere."""

import inspect
import re

import pytest
from cases import CASES
from checkout import ROOT

import torch_fi_ops as fi

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The others' examples need a checkpoint or several processes, and their own tests cover them.
SELF_CONTAINED = [
    "README",
    "attention",
    "autotune",
    "cache",
    "calling",
    "flash_attn",
    "indexer",
    "linear",
    "mla",
    "norm",
    "sampling",
]


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_examples_run(name, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page,) = (page for page in PAGES if page.stem == name)
    code = "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    choice = '"cuda" if torch.cuda.is_available() else "cpu"'
    assert choice in code
    exec(compile(code.replace(choice, repr(device)), str(page), "exec"), {"__name__": "__main__"})


def documented_signatures():
    """Each `fi.name(...)` or `comm.name(...)` that starts a line of a text block, with its parameters."""
    for page in PAGES:
        for block in re.findall(r"^```text\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            yield from re.findall(r"^(fi|comm)\.(\w+) *\((.*?)\)", block, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(("owner", "name", "text"), list(documented_signatures()), ids=lambda x: x[:28])
def test_signature_is_the_function_s(owner, name, text):
    """A last `**word` stands for the other keyword-only parameters."""
    function = getattr(fi if owner == "fi" else fi.Communicator, name)
    actual = {p.name: (p.kind, p.default) for p in inspect.signature(function).parameters.values()}
    actual.pop("self", None)
    shown = {
        p.name: (p.kind, p.default)
        for p in inspect.signature(eval(f"(lambda {text}: None)")).parameters.values()
    }
    if (last := next(reversed(shown))) not in actual and shown[last][0] is inspect.Parameter.VAR_KEYWORD:
        del shown[last]
        actual = {n: x for n, x in actual.items() if n in shown or x[0] is not inspect.Parameter.KEYWORD_ONLY}
    assert list(shown.items()) == list(actual.items())


def test_every_op_has_a_documented_signature():
    assert {case.name for case in CASES} <= {name for _, name, _ in documented_signatures()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
