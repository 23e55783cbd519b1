"""Commands that are encoded ahead of a loop. Forks, exits and a lost device are in test_processes.py."""

import signal
import sys
import threading

import numpy as np
import pytest
import wgpu

import lazygrad as lg
from lazygrad.backends.wgpu import adapters, native, spares
from lazygrad.backends.wgpu.device import WgpuBackend
from lazygrad.backends.wgpu.library import WGPU
from lazygrad.runtime.devices import adopt
from lazygrad.runtime.gpu.pool import OutOfMemoryError

WIDTH, LAYERS = 128, spares.FEWEST_DISPATCHES + 1


class Loop:
    """Each step moves a row along by a place for each layer, and adds to it. A lost or repeated step would show."""

    def __init__(self):
        self.expected = np.arange(WIDTH, dtype=np.float32)
        self.row = lg.tensor(self.expected[None])
        self.shift = lg.tensor(np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1))
        self.jitted = lg.jit(self.move)

    def move(self, amount=1):
        moved = self.row
        for _ in range(LAYERS):
            moved = moved @ self.shift
        return self.row.copy_(moved + amount)[0, 0]

    def note(self, amount=1):
        self.expected = np.roll(self.expected, LAYERS) + amount
        return self.expected[0]

    def run(self, steps=10):
        for _ in range(steps):
            assert self.jitted().item() == self.note()

    def check(self):
        np.testing.assert_array_equal(self.row.numpy()[0], self.expected)


class Ledger:
    """Follows each command buffer of a backend, and notes those that were finished on another thread."""

    def __init__(self, backend, monkeypatch):
        self.open, self.spares_used, self.submits = {}, 0, 0
        calls = backend._queue.calls
        finish, submit, discard = calls.finish, calls.submit, calls.discard

        def finished(encoder):
            command_buffer = finish(encoder)
            self.open[command_buffer] = threading.current_thread().name == "lazygrad encoder"
            return command_buffer

        def submitted(command_buffers):
            self.spares_used += sum(map(self.open.pop, command_buffers))
            self.submits += 1
            submit(command_buffers)

        def discarded(command_buffer):
            del self.open[command_buffer]
            discard(command_buffer)

        for name, function in (("finish", finished), ("submit", submitted), ("discard", discarded)):
            monkeypatch.setattr(calls, name, function)


@pytest.fixture
def backend(adapter):
    lg.set_default_device("wgpu")
    backend = lg.get_default_device()._backend
    backend._queue.spares.clear()
    return backend


@pytest.fixture
def ledger(backend, monkeypatch):
    ledger = Ledger(backend, monkeypatch)
    yield ledger
    backend._queue.spares.clear()
    assert not ledger.open


def test_a_loop_soon_submits_only_spares_and_the_count_of_submits_is_true(ledger):
    before, loop = lg.stats().submits, Loop()
    loop.run()
    used = ledger.spares_used
    loop.run(20)
    assert ledger.spares_used - used == 20
    assert lg.stats().submits - before == ledger.submits
    loop.check()


def test_results_that_are_read_a_turn_late_or_never(ledger):
    loop = Loop()
    queued, expected = loop.jitted(), loop.note()
    for _ in range(60):
        ready, queued = queued, loop.jitted()
        assert ready.item() == expected
        expected = loop.note()
    used = ledger.spares_used
    assert used >= 30  # it takes a few turns with each pair of a result's buffer and a staging buffer
    for _ in range(30):
        loop.jitted(), loop.note()
    assert ledger.spares_used - used >= 15
    loop.check()


def test_a_spare_sees_new_numbers_and_new_data(ledger):
    loop = Loop()
    for amount in range(15):
        assert loop.move(amount).item() == loop.note(amount)  # with no jit, the number is a parameter
    used = ledger.spares_used
    for amount in range(15):
        assert loop.jitted(lg.tensor(float(amount))).item() == loop.note(amount)
    assert 0 < used < ledger.spares_used
    loop.check()


def test_work_that_was_waiting_runs_before_a_spare(backend, ledger, monkeypatch):
    loop = Loop()
    negate = lg.jit(lambda: loop.row.neg_().shape)
    negate(), negate()
    loop.run()
    monkeypatch.setattr(backend._queue, "submit_soon", backend._queue.put_off)
    used, submits = ledger.spares_used, ledger.submits
    for _ in range(5):
        negate()
        loop.expected *= -1
        loop.run(1)
    assert ledger.spares_used - used == ledger.submits - submits == 5


def test_commands_that_never_repeat_get_no_spares_and_push_out_the_old(ledger):
    loop = Loop()
    loop.run()
    kept = [(loop.jitted(), loop.note()) for _ in range(2 * spares.REMEMBERED)]
    assert not ledger.open
    assert all(result.item() == expected for result, expected in kept)


def test_freeing_memory_drops_the_spares_that_name_it(backend, ledger):
    loop = Loop()
    for _ in range(3):
        loop.run()
        backend.release_memory()
        assert not ledger.open
    loop.check()


def test_running_out_of_memory_drops_the_spares_and_the_loop_goes_on(backend, ledger, monkeypatch):
    loop = Loop()
    loop.run()

    def refuse(**descriptor):
        raise wgpu.GPUOutOfMemoryError("Out of Memory")

    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setattr(backend._device, "create_buffer", refuse)
        patch.setattr(backend.pool, "_trim", lambda total: None)  # as when nothing is idle
        lg.ones(12_345_678).realize()
    assert not ledger.open
    loop.run()


@pytest.mark.parametrize("failing", ["record", "finish"])
def test_a_spare_that_cannot_be_made_is_not_missed(backend, ledger, monkeypatch, failing):
    loop, calls, failures = Loop(), backend._queue.calls, []
    works = getattr(calls, failing)

    def fails_for_spares(*args):
        if sys._getframe(1).f_globals is vars(spares):
            failures.append(args)
            raise wgpu.GPUOutOfMemoryError("Out of Memory")
        return works(*args)

    monkeypatch.setattr(calls, failing, fails_for_spares)
    loop.run()
    assert failures and not ledger.spares_used


def test_ctrl_c_while_a_spare_is_awaited_loses_no_step(ledger, monkeypatch):
    loop, wait = Loop(), spares._Spare.wait
    loop.run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(spares._Spare, "wait", lambda spare: signal.raise_signal(signal.SIGINT) or wait(spare))
        loop.jitted()
    loop.note()
    loop.run()
    loop.check()


def test_a_bad_index_in_a_spare_raises_and_skips_its_write(ledger):
    loop, amounts = Loop(), lg.tensor([1.0, 2.0])
    step = lg.jit(lambda index: loop.move(amounts[index + 1]))
    for turn in range(30):
        if turn % 10 < 9:
            assert step(lg.tensor(0)).item() == loop.note(2)
            continue
        used = ledger.spares_used
        with pytest.raises(IndexError, match="index 6"):
            step(lg.tensor(5)).item()
    assert ledger.spares_used == used + 1
    loop.check()


def test_profile_times_every_launch_of_a_loop_that_has_spares(ledger):
    loop = Loop()
    loop.run()
    used, launches = ledger.spares_used, lg.stats().launches
    with lg.profile() as profile:
        loop.run(2)
    assert len(profile.kernels) == lg.stats().launches - launches >= 2 * LAYERS
    assert ledger.spares_used == used
    loop.run()


def test_threads_share_the_spares(ledger):
    loops, finished = [Loop() for _ in range(2)], []

    def work(loop):
        """Racing threads meet the same buffers again only by chance, so it may take a few rounds."""
        for _ in range(25):
            loop.run(40)
            if ledger.spares_used:
                break
        finished.append(loop)

    threads = [threading.Thread(target=work, args=(loop,)) for loop in loops]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(finished) == 2 and ledger.spares_used


def test_spares_work_through_the_public_api_too(adapter, monkeypatch):
    monkeypatch.setattr(native, "mismatch", lambda device: "it is being tested")
    with pytest.warns(UserWarning, match="slower, public API"):
        lg.set_default_device(adopt("wgpu", lambda name: WgpuBackend(adapters.adapters(WGPU)[0], name)))
    backend = lg.get_default_device()._backend
    ledger, loop = Ledger(backend, monkeypatch), Loop()
    loop.run()
    backend.release_memory()
    assert ledger.spares_used and not ledger.open
    loop.run()
    loop.check()
