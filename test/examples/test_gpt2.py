"""The gpt2 example, run as a user runs it."""

import io
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support.language_models import TEXT, small_gpt2, transformers_module, write_small_bpe, write_tokenizer_json
from tokenizers import AddedToken, normalizers

import lazygrad as lg
from lazygrad.examples import gpt2
from lazygrad.nn.models import GPT2, RunFolder, Tokenizer

SHAPE = "--layers 1 --heads 2 --width 16"
QUICK = "--data text.txt --context 16 --batch-size 4 --warmup-steps 2 --eval-batches 2 --sample-tokens 8"
TRAIN = f"train {SHAPE} {QUICK}"
ENVIRONMENT = os.environ | {"BACKEND": "numpy", "OMP_NUM_THREADS": "1"}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(RunFolder, "plot", lambda run: None)  # slow, and tested with RunFolder
    Path("text.txt").write_text(TEXT)


@pytest.fixture
def cli(capsys):
    def call(words, *more, status=0):
        capsys.readouterr()
        assert gpt2.main([*words.split(), *more]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return call


@pytest.fixture
def model():
    tokenizer = write_small_bpe(Path("model"))
    small_gpt2(vocab_size=320).save_pretrained("model")
    return GPT2.from_pretrained("model"), tokenizer


def command(words):
    return [sys.executable, gpt2.__file__, *words.split()]


def run_apart(arguments, **variables):
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 120, "stdin": subprocess.DEVNULL}
    return subprocess.run(arguments, env=ENVIRONMENT | variables, **options)


def logged(folder, name="loss"):
    return [row[name] for row in RunFolder(folder).metrics() if name in row]


def weights(folder):
    return np.concatenate([p.numpy().ravel() for p in GPT2.from_pretrained(folder, device="numpy").parameters()])


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.0005)


# Using a model


def test_generate_prints_text_and_reports_apart(cli, model):
    net, tokenizer = model
    texts = [tokenizer.decode(net.generate(tokenizer.encode(p), 12, 0)) for p in ("é🙂", "the<|endoftext|>")]
    greedy = "generate --model model --temperature 0 --max-new-tokens 12 --ignore-eos"
    out, err = cli(greedy, "--prompt", "é🙂")
    assert out == texts[0] + "\n" and "on numpy" in err and "tokens/s" in err
    assert cli(greedy, "--prompt", "é🙂", "--prompt", "the<|endoftext|>").out == f"{texts[0]}\n---\n{texts[1]}\n"
    assert cli(greedy, "--prompt", "").out == tokenizer.decode(net.generate([0], 12, 0)[1:]) + "\n"
    sys.stdin = io.StringIO("é🙂\n")
    assert cli(greedy).out == out


def test_generate_stops_at_end_of_text(cli, model):
    net, tokenizer = model
    net.wte.weight.data[tokenizer.eos_token_id] = net.ln_f.bias.data.fill_(100)
    net.save_pretrained("model")
    assert cli("generate --model model --prompt the --dtype bfloat16").out == "the\n"


def test_pipes_are_utf8_whatever_the_locale(model):
    arguments = command("generate --model model --prompt - --max-new-tokens 40 --ignore-eos --seed 0")
    variables = ENVIRONMENT | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(arguments, input="日本\r\n🙂".encode(), capture_output=True, env=variables, timeout=120)
    assert done.returncode == 0 and done.stdout.decode().startswith(f"日本{os.linesep}🙂")
    assert b"note: the text is longer than the model's context" in done.stderr


def test_eval_and_inspect(cli, model):
    net, tokenizer = model
    Path("short.txt").write_text("the fox, the dog")
    ids = lg.tensor(tokenizer.encode("the fox, the dog"))
    loss = lg.nn.functional.cross_entropy(net(ids[None, :-1])[0], ids[1:]).item()
    words = cli("eval --model model --data short.txt").out.split()
    assert list(map(float, words[1::2])) == pytest.approx([loss, math.exp(loss), len(ids) - 1], rel=1e-4)
    assert cli("inspect --model model --prompt the --out page.html").out == "page.html\n"
    assert '"text": "he"' in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate --model ./nowhere", "no folder"),
        ("generate --model .", "no config.json"),
        ("generate --model model --temperature -1", "temperature"),
        ("eval --model model --data nowhere.txt", "nowhere.txt"),
        ("eval --model model --data text.txt --context 33", "context of 32"),
        ("eval --model model --data text.txt --context -1", "context"),
        (f"inspect --model model --prompt {'x' * 40}", "context of 32"),
        (f"{TRAIN} --steps 0", "--steps"),
        (f"{TRAIN} --beta2 1", "--beta2"),
        (f"train {QUICK} --init model --tokenizer char", "number the characters anew"),
        (f"{TRAIN} --heads 3", "multiple"),
        (f"{TRAIN} --context 50000", "too few"),
        (f"{TRAIN} --layers 100000", "--layers must be 1,000 or fewer"),
        (f"{TRAIN} --width 10000000", "lower --layers, --width or --context"),
        (f"{TRAIN} --context {10**12}", "lower --layers, --width or --context"),
        (f"{TRAIN} --batch-size {10**10}", "lower --batch-size or --context"),
        (f"{TRAIN} --accumulate {10**30}", "lower --accumulate"),
        (f"train {QUICK} --init model --batch-size {10**10}", "lower --batch-size"),
        (f"{TRAIN} --encoding klingon", "'klingon' is not a text encoding"),
        (f"{TRAIN} --init model", "--layers cannot be combined"),
        (f"train {QUICK} --init model --out model --overwrite", "would replace"),
        ("train --resume model", "no checkpoint"),
    ],
)
def test_bad_input_gets_one_line(cli, model, words, message):
    last = cli(words, status=1).err.splitlines()[-1]
    assert "error: " in last and message in last
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inspect --out mine/index.html", "not a page that lazygrad wrote"),
        ("inspect --out text.txt", "not a page that lazygrad wrote"),
        ("inspect --out mine", "is a folder"),
        ("inspect --out text.txt/page.html", "not a folder"),
        ("inspect --out text.txt/deeper/page.html", "cannot write in"),
        ("export --out mine", "not a page that lazygrad wrote"),
        ("export --out scripts", "belongs to no page"),
        ("export --out text.txt", "not a folder"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_the_model_loads(cli, words, message):
    files = [Path("mine/index.html"), Path("scripts/page.js"), Path("text.txt")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("<p>mine</p>")
    assert message in cli(f"{words} --model ./absent", status=1).err
    assert [file.read_text() for file in files] == ["<p>mine</p>"] * 3


def test_inspect_makes_its_folder_and_replaces_its_own_pages(cli, model):
    page = Path("new/deeper/page.html")
    for prompt in ("one", "two"):
        cli(f"inspect --model model --prompt {prompt} --out {page}")
    written = page.read_text(encoding="utf-8")
    assert '"text": "w"' in written
    unmarked = """<meta content="default-src 'none'; style-src 'unsafe-inline'">\n<title>Inspection</title>"""
    for start in (unmarked, ""):
        page.write_text(start)
        cli(f"inspect --model model --prompt two --out {page}")
        assert page.read_text(encoding="utf-8") == written


def test_scripts_can_import_the_parts_of_training():
    from lazygrad.examples.gpt2 import PRESETS, Trainer, World, build_model

    settings = replace(PRESETS["tiny"], steps=np.int64(1), width=8)
    with World() as world:
        trainer = Trainer(build_model(None, settings, Tokenizer.from_characters("ab")), settings, world, None)
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0]


REFUSALS = {"gated": (403, "GatedRepo"), "forbidden": (403, "Forbidden"), "busy": (503, "Busy")}


class FakeHub(BaseHTTPRequestHandler):
    """Serves the folder "model" as the repository some/model."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        if status := self.server.busy.pop(len(self.server.requests), None):
            self.body = b""
            self.send_response(status)
            self.send_header("Retry-After", "1")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        file = self.server.folder / self.path.rpartition("/")[2]
        known = self.path.startswith("/some/model/resolve/")
        self.body = file.read_bytes() if known and file.is_file() else b""
        status, code = REFUSALS.get(self.path.split("/")[2], (404, "RepoNotFound"))
        self.send_response(200 if self.body else status)
        if not known:  # a missing file gets a bare 404, as from a mirror
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{file.stem}"')
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *args):
        pass


def with_hub(port):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": "hub", "HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "0"}
    return hub | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1"}


def generate_from_hub(port, name, **variables):
    arguments = command(f"generate --model {name} --prompt the --max-new-tokens 3 --seed 0")
    return run_apart(arguments, **with_hub(port) | variables)


@pytest.fixture
def hub(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.folder, server.requests, server.busy = Path("model").resolve(), [], {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_model_is_fetched_once(hub):
    offline = generate_from_hub(hub.server_port, "some/model", HF_HUB_OFFLINE="1")
    assert (offline.returncode, hub.requests) == (3, []) and "while HF_HUB_OFFLINE is set" in offline.stderr
    first = generate_from_hub(hub.server_port, "some/model")
    hub.requests.clear()
    second = generate_from_hub(hub.server_port, "some/model")
    assert (first.returncode, second.returncode, hub.requests) == (0, 0, []), first.stderr
    assert first.stdout == second.stdout and first.stdout.startswith("the")


def test_each_refusal_of_the_hub_says_why(hub):
    says = {"other": "neither a folder nor a model", "gated": "is gated", "forbidden": "HF_TOKEN", "busy": "HTTP 503"}
    program = "import sys, time; from lazygrad.examples.gpt2 import main; time.sleep = lambda seconds: None\n"
    program += "for name in sys.argv[1:]: print(main(['generate', '--model', 'some/' + name]))"
    done = run_apart([sys.executable, "-c", program, *says], **with_hub(hub.server_port))
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert done.stdout.split() == ["1", "1", "3", "3"], done.stderr
    assert all(words in line for words, line in zip(says.values(), errors, strict=True)), errors


def test_a_busy_hub_is_asked_again(hub):
    hub.busy = {1: 429, 2: 503, 3: 429, 6: 503}  # by the number of the request
    program = "import time; time.sleep = print; from lazygrad.nn.models import GPT2; GPT2.from_pretrained('some/model')"
    done = run_apart([sys.executable, "-c", program], **with_hub(hub.server_port))
    assert done.returncode == 0 and not hub.busy and float(done.stdout.split()[0]) >= 1, done.stderr


HUB_TOKENIZER = """
from huggingface_hub import constants, hf_hub_download
from lazygrad.nn.models import GPT2, Tokenizer

for name in ("config.json", "model.safetensors", "vocab.json", "merges.txt"):  # all that version 0.1.0 fetched
    hf_hub_download("some/model", name)
for constants.HF_HUB_OFFLINE in (True, False, True):
    size = GPT2.from_pretrained("some/model").config.tokenizer_size
    print(size, Tokenizer.from_pretrained("some/model").encode("<|user|>he"))
"""


def test_a_tokenizer_json_is_fetched_though_the_vocabulary_is_cached(hub):
    write_tokenizer_json(Path("model"), lambda tokenizer: tokenizer.add_tokens(["<|user|>"]))
    done = run_apart([sys.executable, "-c", HUB_TOKENIZER], **with_hub(hub.server_port))
    offline, online, cached = done.stdout.splitlines()
    assert online == cached == "261 [260, 258]" and offline.startswith("260 [62, "), done.stderr
    assert "may also have a tokenizer.json" in done.stderr


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
@pytest.mark.long
def test_an_unreachable_hub_gives_status_3(fault):
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if fault == "hangs":
            hub.listen()
        done = generate_from_hub(hub.getsockname()[1], "some/model")
    assert done.returncode == 3 and "cannot be reached" in done.stderr and "Traceback" not in done.stderr


# Training


def test_training_with_no_data_learns_and_takes_a_fresh_folder(cli):
    for folder in ("out/tiny", "out/tiny-2"):
        out, err = cli(f"train {SHAPE} --context 16 --steps 40 --eval-every 20 --sample-tokens 30")
        assert len(out) == 31 and folder in err and "tokens/s" in err
    losses = logged("out/tiny", "val_loss")
    assert losses == logged("out/tiny-2", "val_loss") and losses[1] < losses[0] < logged("out/tiny")[0]
    assert len(cli("generate --model out/tiny/best --prompt The --max-new-tokens 9").out) == 13
    assert "--overwrite" in cli(f"{TRAIN} --out out/tiny", status=1).err
    assert RunFolder("out/tiny").load_state()["step"] == 40


@pytest.mark.long
def test_ten_steps_equal_five_and_five(cli, device):
    cli(f"{TRAIN} --dropout 0.2 --steps 10 --sample-every 3 --out whole")
    cli(f"{TRAIN} --dropout 0.2 --steps 5 --out parts")
    cli("train --resume parts --steps 10")
    assert len(logged("whole")) == 10 and logged("parts") == pytest.approx(logged("whole"), abs=1e-6)
    np.testing.assert_allclose(weights("parts"), weights("whole"), atol=1e-4)
    lg.set_default_device("numpy")
    cli(f"{TRAIN} --steps 2 --out plain")
    assert logged("plain") != pytest.approx(logged("whole")[:2], abs=1e-4)


def test_resuming_on_other_data_is_refused(cli):
    cli(f"{TRAIN} --steps 2 --out run")
    Path("text.txt").write_text(TEXT[::-1])
    assert "data differs" in cli("train --resume run --steps 4", status=1).err


def test_a_run_names_a_guessed_encoding_and_remembers_a_given_one(cli):
    Path("text.txt").write_text(TEXT.replace("fox", "café"), encoding="cp1252")
    assert "text.txt as cp1252" in cli(f"{TRAIN} --steps 1 --out guessed").err
    assert Tokenizer.from_pretrained("guessed").encode("é")
    assert "note" not in cli(f"{TRAIN} --steps 1 --encoding cp437 --out given").err
    assert "note" not in cli("train --resume given --steps 2").err + cli("train --resume given --steps 3").err
    assert Tokenizer.from_pretrained("given").encode("Θ") and len(logged("given")) == 3
    assert "does not have 'é'" in cli("eval --model given --data text.txt", status=1).err
    assert "loss" in cli("eval --model given --data text.txt --encoding cp437").out


@pytest.mark.parametrize("pattern", ["training-*", "model.safetensors", "best/training-*", "best/model.safetensors"])
def test_resuming_refuses_a_flipped_bit_before_the_first_step(cli, pattern):
    cli(f"{TRAIN} --steps 1 --out run")
    file = next(Path("run").glob(pattern))
    data = file.read_bytes()
    file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    err = cli("train --resume run --steps 3", status=1).err
    assert f"{file} is damaged" in err and "Training" not in err and len(logged("run")) == 1
    if "best" in pattern:
        assert f"delete {Path('run/best')}" in err
        shutil.rmtree("run/best")
        cli("train --resume run --steps 3")


def test_a_run_keeps_a_tokenizer_that_says_more(cli):
    def change(tokenizer):
        tokenizer.add_tokens([AddedToken("fox", lstrip=True)])
        tokenizer.normalizer = normalizers.Replace("lazy", "idle")

    reference = write_tokenizer_json(Path("words"), change)
    cli(f"{TRAIN} --tokenizer words/ --steps 1 --out run")
    shutil.rmtree("words")
    cli("train --resume run --steps 2")
    for folder in ("run", "run/best"):
        assert Tokenizer.from_pretrained(folder).encode(TEXT) == reference.encode(TEXT).ids
    assert "cannot run this tokenizer" in cli("export --model run --out page", status=1).err
    assert not list(Path("page").iterdir())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32_and_is_resumed(cli, dtype):
    cli(f"{TRAIN} --steps 6 --out plain")
    cli(f"{TRAIN} --steps 6 --dtype {dtype} --out mixed")
    cli(f"{TRAIN} --steps 3 --dtype {dtype} --out halves")
    cli("train --resume halves --steps 6")
    assert logged("halves") == pytest.approx(logged("mixed"), abs=1e-6)
    assert logged("mixed") == pytest.approx(logged("plain"), abs=0.02)
    assert logged("mixed") != pytest.approx(logged("plain"), abs=1e-5)
    assert "--dtype must be" in cli(f"{TRAIN} --dtype float64", status=1).err


def test_float16_skips_the_steps_that_overflow_and_resumes_exactly(cli):
    one_token = f"{TRAIN} --dtype float16 --context 1 --batch-size 1"  # whose gradients are large
    cli(f"{one_token} --steps 12 --out whole")
    cli(f"{one_token} --steps 1 --out parts")
    for steps in (6, 12):
        cli(f"train --resume parts --steps {steps}")
    rows = [row for row in RunFolder("whole").metrics() if "loss" in row]
    skipped = [row["grad_norm"] is None for row in rows]
    assert skipped[0] and not all(skipped[:6])
    assert logged("whole", "loss_scale") == [2.0 ** (16 - sum(skipped[:step])) for step in range(12)]
    assert RunFolder("whole").load_state()["optimizer"]["state"][0]["step"] == skipped.count(False)
    for name in ("loss", "grad_norm", "loss_scale"):
        assert logged("parts", name) == logged("whole", name)
    assert (weights("parts") == weights("whole")).all()
    for steps, dtype in ((13, "float32"), (14, "float16")):
        cli(f"train --resume parts --steps {steps} --dtype {dtype}")
    assert logged("parts", "loss_scale")[12:] == [2.0**16]


def test_float16_stops_if_no_scale_gives_finite_gradients(cli, monkeypatch):
    loss_of = lg.nn.functional.cross_entropy
    monkeypatch.setattr(lg.nn.functional, "cross_entropy", lambda x, y: loss_of(x, y) + (x * 0).sum().sqrt())
    err = cli(f"{TRAIN} --dtype float16 --steps 30 --out run", status=1).err
    assert "grad_norm is nan at step 17" in err


def test_accumulation_equals_a_larger_batch(cli):
    cli(f"{TRAIN} --steps 6 --out large")
    cli(f"{TRAIN} --steps 6 --batch-size 1 --accumulate 4 --out parts")
    for name in ("loss", "grad_norm"):
        assert logged("parts", name) == pytest.approx(logged("large", name), abs=1e-5)


def test_schedule_decay_and_best_model(cli):
    cli(f"{TRAIN} --steps 8 --decay-steps 6 --lr 0.5 --eval-every 1 --eval-batches 99 --val-data text.txt --out run")
    assert logged("run", "lr") == pytest.approx([0.25, 0.5, 0.4341, 0.275, 0.1159, 0.05, 0.05, 0.05], abs=1e-4)
    state = RunFolder("run").load_state()["optimizer"]
    dimensions = [{state["state"][n]["exp_avg"].ndim for n in group["params"]} for group in state["param_groups"]]
    assert dimensions == [{2}, {1}] and [group["weight_decay"] for group in state["param_groups"]] == [0.1, 0]
    cli("train --resume run --steps 9 --lr 50")
    losses = logged("run", "val_loss")
    best = float(cli("eval --model run/best --data text.txt").out.split()[1])
    assert min(losses) < losses[-1] and best == pytest.approx(min(losses), abs=0.02)


def test_fine_tuning_on_a_token_file(cli, model):
    np.array(model[1].encode(TEXT), "<u2").tofile("tokens.bin")
    cli("train --init model --data tokens.bin --steps 4 --accumulate 1 --sample-tokens 4 --out tuned")
    assert 0 < np.abs(weights("tuned") - weights("model")).max() < 1e-3
    assert Tokenizer.from_pretrained("tuned").encode(TEXT) == model[1].encode(TEXT)


def test_transformers_gives_our_logits_from_a_checkpoint(cli, torch):
    write_small_bpe(Path("bpe"))
    cli(f"{TRAIN} --tokenizer bpe/ --steps 5 --dropout 0.1 --out run")
    transformers = transformers_module()
    ids = transformers.AutoTokenizer.from_pretrained("run").encode("the lazy fox")
    expected = transformers.AutoModelForCausalLM.from_pretrained("run")(torch.tensor([ids])).logits.detach().numpy()
    ours = GPT2.from_pretrained("run")(lg.tensor([Tokenizer.from_pretrained("run").encode("the lazy fox")]))
    np.testing.assert_allclose(ours.numpy(), expected, atol=1e-5)


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(cli):
    cli(f"{TRAIN} --steps 3 --out run")
    good = weights("run")
    err = cli("train --resume run --steps 20 --lr 1e30 --save-every 1", status=1).err
    assert "training stopped and the checkpoint of step 3 is kept" in err
    assert RunFolder("run").load_state()["step"] == 3 and (weights("run") == good).all()


@posix_only
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_goes_on_as_if_never_stopped(cli, how):
    settings = f"{TRAIN} --dropout 0.1 --decay-steps 50"
    saving = "--save-every 1" if how == "SIGKILL" else "--save-every 0"
    arguments = command(f"{settings} --steps 1000000 --eval-every 0 {saving} --out run")
    with subprocess.Popen(arguments, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: len(logged("run")) > 2, process)
            mid_save = Path("run/.lazygrad-partial/config.json")
            wait_for(lambda: how == "SIGINT" or mid_save.exists(), process)
            process.send_signal(getattr(signal, how))
            assert process.wait(120) == (130 if how == "SIGINT" else -9)
        finally:
            process.kill()
    step = RunFolder("run").load_state()["step"]
    assert len(logged("run")) - step in ((0,) if how == "SIGINT" else (0, 1))
    cli(f"train --resume run --steps {step + 3}")
    cli(f"{settings} --steps {step + 3} --out whole")
    assert logged("run") == pytest.approx(logged("whole"), abs=1e-6)


@posix_only
def test_a_run_saves_though_nothing_reads_its_output():
    """Ctrl-C on `train 2>&1 | tee log` ends `tee` first."""
    arguments = command(f"{TRAIN} --steps 1000000 --eval-every 1 --save-every 0 --out run")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    Path("matplotlib.py").write_text("raise ImportError")  # the plot is slow
    variables = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])}
    with subprocess.Popen(arguments, env=variables, **options) as process:
        try:
            wait_for(lambda: logged("run"), process)
            process.stdout.close()
            steps = len(logged("run"))
            wait_for(lambda: len(logged("run")) > steps + 1, process)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()
    assert RunFolder("run").load_state()["step"] == len(logged("run"))


@posix_only
@pytest.mark.parametrize(("handler", "stops"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_hang_up_stops_a_run_unless_it_is_under_nohup(handler, stops):
    before, interrupt = signal.signal(signal.SIGHUP, handler), signal.getsignal(signal.SIGINT)
    try:
        with gpt2.deferred_interrupts() as caught:
            assert signal.getsignal(signal.SIGHUP) is not signal.SIG_DFL
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert bool(caught) == stops and signal.getsignal(signal.SIGINT) is interrupt


def test_a_run_needs_no_stderr(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert gpt2.main(f"{TRAIN} --steps 1 --out run".split()) == 0 and RunFolder("run").load_state()["step"] == 1


def test_two_ranks_equal_one_with_twice_the_batch(cli, mpiexec):
    settings = f"{TRAIN} --steps 6 --eval-batches 99"
    done = run_apart([*mpiexec, *command(f"{settings} --batch-size 1 --accumulate 2 --out two")])
    assert done.returncode == 0 and done.stderr.count("on 2 ranks") == 1, done.stderr
    cli(f"{settings} --out one")
    for name in ("loss", "grad_norm", "val_loss"):
        assert logged("two", name) == pytest.approx(logged("one", name), abs=1e-5)


RANKS = """
import json, os, sys
import lazygrad as lg
from lazygrad.nn.distributed import World

with World() as world:
    lg.manual_seed(world.rank)
    net = lg.nn.ModuleList(lg.nn.Linear(1, 1) for _ in range(3))
    world.broadcast_weights(net)
    net[0](lg.tensor([2.0 + 4 * world.rank])).sum().backward()
    if world.rank:
        net[1](lg.tensor([6.0])).sum().backward()
        eval(sys.argv[1])
    world.average_gradients(net.parameters(), bucket_bytes=12)
    with open(f"rank{world.rank}", "w") as file:
        json.dump([[p.item(), None if p.grad is None else p.grad.item()] for p in net.parameters()], file)
"""


def test_ranks_share_weights_and_average_gradients(mpiexec):
    assert run_apart([*mpiexec, sys.executable, "-c", RANKS, "0"]).returncode == 0
    first, second = (json.loads(Path(f"rank{rank}").read_text()) for rank in range(2))
    assert first == second and [grad for _, grad in first] == [4, 1, 3, 0.5, None, None]


@pytest.mark.parametrize("death", ["1 / 0", "sys.exit(0)", "sys.exit(3)", "os.kill(os.getpid(), 9)"])
def test_a_rank_that_dies_ends_the_job(mpiexec, death):
    done = run_apart([*mpiexec, sys.executable, "-c", RANKS, death])
    assert done.returncode != 0 and not Path("rank0").exists()
    if death == "sys.exit(0)":  # which is no failure until the other rank needs this one
        assert "rank 0 cannot go on, since 1 of the 2 ranks exited" in done.stderr
    if death == "sys.exit(3)":
        assert done.returncode == 3


LEAVING = """
import sys, time
from lazygrad.nn.distributed import World

with World() as world:
    total = World().sum([1])
    if world.rank:
        sys.exit()
    time.sleep(0.3)
    print(total)
    sys.exit(0)
"""


def test_ranks_that_exit_with_status_0_let_the_others_finish(mpiexec):
    done = run_apart([*mpiexec, sys.executable, "-c", LEAVING])
    assert (done.returncode, done.stdout, done.stderr) == (0, "[2.0]\n", "")
