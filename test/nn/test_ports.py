"""The PyTorch programs in `ports/` follow the same losses from the same weights, with only their imports changed."""

import os
import re
import socket
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from support import ports

import lazygrad as lg

SCRIPTS = Path(__file__).parent / "ports" / "scripts"
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


def loaded(library, name, monkeypatch):
    source = (Path(__file__).parent / "ports" / f"{name}.py").read_text(encoding="utf-8")
    if library is lg:
        source = ports.with_our_imports(source)
    module = types.ModuleType("port")
    monkeypatch.setitem(sys.modules, "port", module)
    exec(compile(source, name, "exec"), vars(module))
    return module


@pytest.mark.parametrize("name", ["gpt", "cnn"])
@pytest.mark.long
def test_port(device, reference, name, monkeypatch):
    def train_from_scratch(library):
        program = loaded(library, name, monkeypatch)
        library.manual_seed(0)
        model = program.Model()
        first_weights = {key: value.numpy().copy() for key, value in model.state_dict().items()}
        return first_weights, *program.train(model)

    first_weights, expected, their_predictions = reference.run(train_from_scratch)
    ours = loaded(lg, name, monkeypatch)
    our_model = ours.Model()
    our_model.load_state_dict({key: lg.tensor(value) for key, value in first_weights.items()})
    assert {parameter.device.type for parameter in our_model.parameters()} == {device}
    losses, predictions = ours.train(our_model)
    assert expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert predictions == their_predictions


def assert_same_output(ours, theirs):
    assert NUMBER.sub("#", ours) == NUMBER.sub("#", theirs) and theirs.count("\n") >= 4
    numbers = [[float(number) for number in NUMBER.findall(text)] for text in (ours, theirs)]
    np.testing.assert_allclose(*numbers, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*GradScaler", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", ["train_gpt", "dcgan", "lstm_language_model", "policy_gradient"])
@pytest.mark.long
def test_script(device, reference, name, tmp_path, monkeypatch, capsys):
    def output(library, device="cpu"):
        ports.run(library, SCRIPTS / f"{name}.py", "--device", device)
        return capsys.readouterr().out

    if device.startswith("cuda") and name == "train_gpt":
        pytest.skip("on CUDA this script computes in 16 bits")
    monkeypatch.chdir(tmp_path)
    ours = output(lg, device)
    lg.set_default_device("numpy")  # for PyTorch's random numbers
    assert_same_output(ours, output(lg if not reference.is_pytorch else sys.modules["torch"]))


@pytest.mark.long
def test_the_gpt_script_on_two_ranks(torch, mpiexec, tmp_path):
    def start(launcher, library, **variables):
        command = [*launcher, sys.executable, ports.__file__, library, SCRIPTS / "train_gpt.py", "--device", "cpu"]
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

    def output(*processes):
        try:
            texts = [process.communicate(timeout=300)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert not any(process.returncode for process in processes)
        return texts[0][texts[0].index("step 0") :]

    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    theirs = output(*[start([], "torch", RANK=rank, LOCAL_RANK=rank, **meeting) for rank in "01"])
    assert_same_output(output(start(mpiexec, "lazygrad")), theirs)
