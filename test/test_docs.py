"""The samples in the manual run and print what it shows, and its links and source paths lead somewhere.

A `text` block right after a `python` block is that sample's output.
Commands that install, build or test the project are left out. Training is cut to two steps of a tiny model.
"""

import contextlib
import gc
import importlib
import io
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.browser import call
from support.damage import FROZEN
from support.language_models import TEXT, small_gpt2, write_chat_model, write_small_bpe

import lazygrad as lg
from lazygrad.nn.models import RunFolder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their kernels have tests of their own, and are slow to compile.
HOST_ONLY = ("gpt2.md", "browser.md", "web-mlp.md", "several-gpus.md", "llm.md", "lora.md")
RUN_APART = "pytorch.md"  # its samples change PyTorch for the whole process, so torch_device/ runs them


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def python_samples(page):
    """Each sample, with the output that the page shows for it or else ""."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    """The example and the arguments of each command that runs one, less what stands before `python`."""
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    found = [re.search(r"python (?:examples/(\w+)\.py|-m lazygrad\.examples\.(\w+))(.*)", line) for line in lines]
    return [(match[1] or match[2], shlex.split(match[3], comments=True)) for match in found if match]


def pages_with(samples):
    return pytest.mark.parametrize(
        "manual", [page for page in PAGES if samples(page) and page.name != RUN_APART], ids=lambda page: page.name
    )


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The files that the samples name. A folder stands in for the hub's model of the same name."""
    monkeypatch.chdir(tmp_path)
    for name in ("openai-community/gpt2", "distilbert/distilgpt2"):
        size = len(write_small_bpe(Path(name)))
        small_gpt2(vocab_size=size, n_positions=128, n_layer=1).save_pretrained(name)
    write_chat_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), num_hidden_layers=1)
    for name in ("input.txt", "held-out.txt", "tinyshakespeare.txt"):
        Path(name).write_text(TEXT[:3000])
    Path("chats.jsonl").write_text("".join(blocks("docs/finetuning.md", "json")) * 2)
    shutil.copy(FROZEN / "mlp.json", "model.json")


def run_python(page):
    gc.collect()  # a sample measures memory, so no earlier test's garbage may be freed while it runs
    names = {}
    for sample, shown in python_samples(page):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(sample, names)
        if shown:
            assert printed.getvalue() == shown, sample
    return names


@pages_with(python_samples)
def test_python_samples_run(manual, device, request):
    if manual.name == "benchmarks.md" and device == "numpy":
        pytest.skip("the page profiles a GPU")
    if manual.name in HOST_ONLY and device != "numpy":
        pytest.skip("the page's kernels are tested elsewhere")
    if manual.name == "llm.md":
        pytest.importorskip("jinja2", reason="the llm extra is not installed")
    request.getfixturevalue("workspace")
    assert len(run_python(manual)) > 1


@pytest.mark.parametrize("backend", ["wgpu", "numpy"])
def test_the_first_example_prints_what_the_readme_shows(backend, request, tmp_path):
    command = f"$ BACKEND={backend} python first.py\n"
    [shown] = [block.removeprefix(command) for block in blocks("README.md", "console") if block.startswith(command)]
    if backend == "wgpu":
        request.getfixturevalue("adapter")
        shown = re.sub("(?<=kernel for ).*(?=, allocating)", lg.devices()[0].name, shown)
    script = tmp_path / "first.py"
    script.write_text(blocks("README.md", "python")[0])
    printed = subprocess.check_output([sys.executable, script], env=os.environ | {"BACKEND": backend}, text=True)
    assert printed == shown


def shortened(example, arguments):
    if example == "mlp":
        return [*arguments, "--steps", "2", "--rows", "8"]
    if example == "llm" and arguments[0] in ("chat", "generate"):
        return [*arguments, "--prompt", "Hi", "--max-new-tokens", "2"]
    if arguments[:1] == ["finetune"]:
        return [*arguments, "--steps", "2", "--accumulate", "1", "--context", "128", "--sample-tokens", "2"]
    if arguments[:1] != ["train"]:
        return arguments
    more = "--steps 2 --batch-size 1 --accumulate 1 --context 16 --eval-batches 1 --sample-tokens 2"
    shape = "" if {"--init", "--resume"} & set(arguments) else "--layers 1 --heads 1 --width 8"
    return [*arguments, *more.split(), *shape.split()]


@pages_with(commands)
def test_commands_run(manual, workspace, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(RunFolder, "plot", lambda run: None)  # slow, and tested with RunFolder
    for example, arguments in commands(manual):
        if example == "llm":
            pytest.importorskip("jinja2", reason="the llm extra is not installed")
        status = importlib.import_module(f"lazygrad.examples.{example}").main(shortened(example, arguments))
        out, err = capsys.readouterr()
        assert not status and out, (arguments, err)


def test_javascript_samples_run(page, workspace):
    assert [manual.name for manual in PAGES if blocks(manual, "js")] == ["browser.md"]
    first, second = blocks("docs/browser.md", "js")
    model = run_python("docs/browser.md")["model"]
    Path("site/first.js").write_text(first + "export { load, outputs };")
    Path("site/index.html").write_text("<!doctype html>")
    page.goto("/site/")
    code = f"""
      const {{ load, outputs }} = await import("./first.js");
      const device = await (await navigator.gpu.requestAdapter()).requestDevice();
      const {{ COPY_SRC, COPY_DST, MAP_READ }} = GPUBufferUsage;
      const pointsBuffer = device.createBuffer({{ size: 4 * 19, usage: COPY_SRC }});
      const coloursBuffer = device.createBuffer({{ size: 4, usage: COPY_DST | MAP_READ }});
      {second}
      await coloursBuffer.mapAsync(GPUMapMode.READ);
      return [outputs, new Float32Array(coloursBuffer.getMappedRange())];"""
    outputs, colours = call(page, code)
    expected = model(model.layers[0].weight.new_zeros(19)).item()
    np.testing.assert_allclose([*outputs, *colours], [expected] * 1001, atol=1e-6)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_and_dotted_names_exist(page):
    text = page.read_text("utf-8")
    for path in re.findall(r"(?<![\w/.])(?:ops|lazy|backends|nn|examples|test)/[\w/.*]*[\w/*]", text):
        assert list(ROOT.glob(path)), path
    for name in re.findall(r"`(lazygrad(?:\.\w{2,}){2,})`", text):  # not the file lazygrad.d.ts
        pkgutil.resolve_name(name)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]
