"""Faults that need a process of their own: forks, exits, a lost or full device, and a Jupyter kernel."""

import os
import subprocess
import sys
import textwrap

import pytest

import lazygrad as lg

HANG_SECONDS = 180
PRELUDE = """
import contextlib, os, sys, threading
import numpy as np
import lazygrad as lg

@contextlib.contextmanager
def raises(text):
    try:
        yield
    except RuntimeError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"nothing was raised about {text}")
"""


def run(script, backend):
    """It must end cleanly. Gives what it printed, to stdout and to stderr."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    environment = os.environ | {"BACKEND": backend}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_cannot_use_the_gpu_but_can_use_numpy_and_exit(gpu):
    script = """
        def in_a_child(*uses):
            if not os.fork():
                for use in uses:
                    with raises("after fork"):
                        use()
                print((lg.ones(2, device="numpy") + 1).tolist())
                sys.exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

        lg.devices()  # this loads the drivers
        in_a_child(lambda: lg.ones(1))

        x, stop = lg.ones(4).realize(), threading.Event()
        double = lg.jit(lambda x: x * 2)

        def compute():
            while not stop.is_set():
                assert double(x).tolist() == [2] * 4

        thread = threading.Thread(target=compute, daemon=True)
        thread.start()
        uses = x.tolist, (x + 1).realize, lambda: double(x), lambda: lg.tensor([1]), lg.synchronize
        in_a_child(*uses)
        stop.set()
        thread.join()
        print(double(x).tolist())
    """
    assert run(script, gpu) == ("[2.0, 2.0]\n[2.0, 2.0]\n[2.0, 2.0, 2.0, 2.0]\n", "")


def test_a_recording_may_outlive_its_model_and_lazygrad_at_exit():
    script = """
        model = lg.nn.Linear(2, 2)
        step = lg.jit(lambda x: model(x))
        for _ in range(3):
            step(lg.ones(2))
        sys.kept = step, list(sys.modules.values())  # Python then empties each module, and sys last
    """
    assert run(script, "numpy") == ("", "")


def test_threads_may_outlive_the_main_one_and_work_may_be_in_flight_at_exit(gpu):
    script = """
        x = lg.ones(256, 256).realize()

        def forever():
            while True:
                (x + 1).sum().item()

        def after_the_main_thread():
            threading.main_thread().join()
            print((x.softmax(0) @ x).sum().item())
            for _ in range(5):
                (x @ x).realize()

        threading.Thread(target=forever, daemon=True).start()
        threading.Thread(target=after_the_main_thread).start()
    """
    assert run(script, gpu) == ("65536.0\n", "")


def test_a_lost_device_raises_at_every_use_and_numpy_still_works(webgpu):
    script = """
        from lazygrad.backends.wgpu import open_variant

        library = lg.get_default_device()._backend._library

        def profile(x):
            with lg.profile(x.device):
                (x * 2).realize()

        USES = [
            lambda x, double: x.tolist(),
            lambda x, double: (x * 2).realize(),
            lambda x, double: double(x),
            lambda x, double: x.exp().realize(),  # a compile
            lambda x, double: lg.tensor(np.ones(4, np.float32), device=x.device),
            lambda x, double: lg.tensor(np.ones(1 << 20, np.float32), device=x.device),
            lambda x, double: lg.synchronize(x.device),
            lambda x, double: profile(x),
        ]
        for number, first in enumerate(USES):  # each use is once the first to meet the loss
            device = open_variant(library=library, units=1 + number)
            x, double = lg.ones(4, device=device).realize(), lg.jit(lambda x: x * 2)
            assert double(x).tolist() == (x * 2).tolist()
            x.device._backend._device.destroy()
            for use in (first, *USES):
                with raises("the device was lost"):
                    use(x, double)
        print((lg.ones(2, device="numpy") + 1).tolist(), (lg.ones(2) + 1).tolist())
    """
    assert run(script, webgpu)[0] == "[2.0, 2.0] [2.0, 2.0]\n"


# A loop that is long enough to have its commands encoded ahead, by a second thread.
LOOP = """
        def make_loop(device=None):
            x, swap = lg.ones(1, 128, device=device).realize(), lg.eye(128, device=device).flip(0).realize()

            @lg.jit
            def step():
                y = x
                for _ in range(40):
                    y = y @ swap
                return x.copy_(y + 1)[0, 0]

            assert [step().item() for _ in range(10)] == list(range(2, 12))
            assert any(commands.spares for commands in x.device._backend._queue.spares._recent.values())
            return step
"""


def test_spare_commands_are_not_submitted_to_a_lost_device(webgpu):
    script = """
        step = make_loop()
        lg.synchronize()
        queue = lg.get_default_device()._backend._queue
        queue.spares.close()  # so that they are all finished before the loss
        lg.get_default_device()._backend._device.destroy()
        for _ in range(2):
            with raises("the device was lost"):
                step()
        print("alive")
    """
    assert run(LOOP + script, webgpu)[0] == "alive\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_and_the_exit_may_come_while_commands_are_being_encoded(webgpu):
    script = """
        import atexit

        atexit.register(lambda: print([step().item() for _ in range(5)][-1]))  # it runs after lazygrad's own
        step, other = make_loop(), make_loop()

        def forever():
            while True:
                other()

        threading.Thread(target=forever, daemon=True).start()
        for _ in range(3):
            step()
            if not os.fork():
                with raises("after fork"):
                    step()
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """
    assert run(LOOP + script, webgpu) == ("19.0\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_a_driver_that_is_really_out_of_memory_raises_and_recovers(adapter):
    """Not on Dawn: the only software driver that it accepts crashes here, under wgpu too."""
    script = """
        import resource

        if lg.devices()[0].type != "cpu":
            sys.exit(print("skip"))
        data = np.arange(8 << 20, dtype=np.float32)
        x, small = lg.tensor(data), lg.tensor([1.0, 2.0])
        (x + 1).realize(), (small * 2).tolist()
        lg.synchronize()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), resource.RLIM_INFINITY))
        for make in (lambda: (x + 1).realize(), lambda: lg.tensor(data)):
            held = []
            with raises("33,554,432"):
                for _ in range(100):
                    held.append(make())
            assert (small * 2).tolist() == [2, 4]
            del held
            x.device._backend.release_memory()  # numpy needs room too
            assert np.array_equal(x.numpy(), data)
    """
    if run(script, "wgpu")[0] == "skip\n":
        pytest.skip("only a software adapter's memory is the process's own")


def test_numpy_is_the_default_where_wgpu_does_not_load():
    out, err = run("sys.modules['wgpu'] = None; print(lg.ones(1).device, lg.ones(1, device='cpu').device)", "")
    assert out == "numpy numpy\n" and err.startswith("lazygrad: using numpy, since wgpu could not be loaded")


@pytest.mark.parametrize(
    "first_use",
    [
        "lg.tensor([1.5]).bfloat16()",
        "lg.tensor([1.5], dtype=lg.bfloat16) * lg.finfo(lg.bfloat16).eps * 128",
        "lg.load(f'{folder}/model.safetensors')['transformer.ln_f.bias'][:1]",
        "lg.nn.models.GPT2.from_pretrained(folder, dtype=lg.bfloat16).ln_f.bias[:1]",
    ],
    ids=["cast", "finfo", "load", "from_pretrained"],
)
def test_the_slow_import_of_ml_dtypes_waits_for_the_first_bfloat16(first_use, tmp_path):
    config = lg.nn.models.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=4, n_positions=4, eos_token_id=None)
    model = lg.nn.models.GPT2(config)
    lg.nn.init.constant_(model.ln_f.bias, 1.5)
    model.to(lg.bfloat16).save_pretrained(tmp_path)
    script = f"""
        folder = {str(tmp_path)!r}
        lg.save(lg.nn.Linear(2, 2).half().state_dict(), f"{{folder}}/half")
        lg.load(f"{{folder}}/half"), lg.finfo(lg.float16), lg.nn.models.GPT2
        assert "ml_dtypes" not in sys.modules
        array = ({first_use}).detach().numpy()
        print(array.dtype, (lg.ones(1) * array[0]).tolist(), (lg.ones(1) == np.str_("a")))
    """
    assert run(script, "numpy")[0] == "bfloat16 [1.5] False\n"


def test_jupyter_with_an_interrupt_and_a_cell_that_is_run_again(gpu, tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, client = manager.start_new_kernel(HANG_SECONDS, env=os.environ | {"BACKEND": gpu})

    def cell(code):
        """What it printed, and the name of its error. A cell that prints "running" is interrupted."""
        printed = []

        def watch(message):
            printed.append(message["content"].get("text", ""))
            if "running" in printed[-1]:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(
            textwrap.dedent(code), output_hook=watch, stop_on_error=False, timeout=HANG_SECONDS
        )
        return "".join(printed).strip(), reply["content"].get("ename")

    define = """
        import asyncio, itertools, lazygrad as lg
        assert asyncio.get_running_loop()
        up, down = lg.zeros(500).realize(), lg.zeros(300).realize()

        @lg.jit
        def step():
            return up.add_(1).sum() + down.sub_(1).sum()

        print(step().item())
    """
    loop = """
        for turn in itertools.count():
            step().item()
            if turn == 3:
                print("running", flush=True)
    """
    check = """
        steps = up[0].item()
        print(steps > 4, up.tolist() == [steps] * 500, down.tolist() == [-steps] * 300, step().item() / (steps + 1))
    """
    try:
        for _ in range(2):
            assert cell(define) == ("200.0", None)
            for _ in range(2):
                assert cell(loop) == ("running", "KeyboardInterrupt")
                assert cell(check) == ("True True True 200.0", None)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
