"""The samples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/backends.md", "docs/benchmarks.md"])
def test_samples_run(page, device, tmp_path, monkeypatch):
    if "benchmarks" in page and device == "numpy":
        pytest.skip("the page profiles a GPU")
    monkeypatch.chdir(tmp_path)
    samples, names = blocks(page, "python"), {}
    assert samples
    for sample in samples:
        exec(sample, names)


def test_the_kernel_on_the_compiler_page_is_real_output(capsys):
    exec(blocks("docs/compiler.md", "python")[0], {})
    assert capsys.readouterr().out.strip() == blocks("docs/compiler.md", "wgsl")[0].strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
