"""Interrupts, threads and forks."""

import os
import signal
import threading

import pytest

import lazygrad as lg


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])
def test_ctrl_c_just_after_a_launch_loses_no_tensor(adapter, monkeypatch, wrap):
    lg.set_default_device("wgpu")
    backend, x = lg.get_default_device()._backend, lg.zeros(1000).realize()
    step, submit = wrap(lambda: x.add_(1).realize()[0] + 0), backend.submit
    step()

    def interrupted(batch):
        result = submit(batch)
        signal.raise_signal(signal.SIGINT)
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backend, "submit", interrupted)
        step()
    assert x.tolist() == [2] * 1000


def test_threads_compute_at_once_each_with_its_own_grad_mode(device):
    weight, results = lg.ones(8, requires_grad=True), {}

    def work(number):
        total = lg.zeros(8)
        with lg.set_grad_enabled(number % 2 == 0):
            for _ in range(30):
                total += (weight * number).detach()
                total.sum().item()
            results[number] = total.sum().item(), (weight * 2).requires_grad

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: (240 * number, number % 2 == 0) for number in range(4)}


def test_use_after_fork_raises(adapter, monkeypatch):
    x = lg.ones(4, device="wgpu").realize()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        for use in (x.tolist, (x + 1).realize, lambda: lg.tensor([1], device="wgpu")):
            with pytest.raises(RuntimeError, match="after fork"):
                use()
    assert x.tolist() == [1] * 4
