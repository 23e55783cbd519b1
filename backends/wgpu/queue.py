"""One device's queue: when work is submitted, how it is waited for, and what happens once the device is lost.

wgpu-native aborts the process when a submit or a poll fails. So every failure that it does report is checked for a
lost device, and a lost device is never called again. The methods here need Ctrl-C to be held back.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from lazygrad.backends.wgpu import lifetime
from lazygrad.backends.wgpu.calls import Calls, Clear, Copy, Dispatch, Requests
from lazygrad.backends.wgpu.spares import Spares
from lazygrad.runtime import interrupts
from lazygrad.runtime.backend import DeviceInfo, Stats

IN_FLIGHT = 32  # submits; the host may run up to twice this far ahead of the device
MAX_WAITING = 32  # dispatches that may wait for a later submit
# They also wait for so long after a short submit, or a host that its submits slow would never find the device busy.
GATHER_SECONDS = 2e-4
EXIT_SECONDS = 1  # how long the end of the process waits for a GPU, whose driver can cancel the rest


class Queue:
    def __init__(self, calls: Calls, info: DeviceInfo, stats: Stats) -> None:
        self.calls = calls
        self.spares = Spares(self.calls)
        self.is_hardware = info.type != "cpu"
        self._gathers = info.type == "discrete gpu"  # on a slower device, gathered plans could meet the watchdog
        self._name, self.stats = info.name, stats
        self._is_lost = False
        self._waiting: list[Dispatch] = []
        # Each is answered when the work before it is done: short work, every IN_FLIGHT submits, and all of it.
        self._short, self._laps, self._everything = Requests(), Requests(), Requests()
        self._submits, self._short_time = 0, 0.0
        lifetime.at_exit.append(self._wait_at_exit)

    # Failure

    def check(self) -> None:
        """Raise if the device cannot be used."""
        lifetime.check()
        if self._is_lost:
            raise self._lose()

    def _lose(self) -> RuntimeError:
        self._is_lost = True
        return RuntimeError(
            f"the device was lost: {self._name} was reset or removed, or its driver ran out of memory. "
            "Its tensors are gone, and only a new process can use it again"
        )

    def probe(self) -> None:
        """Like `check`, but it asks the library, which has no plainer way to tell."""
        self.check()
        try:
            self.calls.touch()
        except self.calls.Error as answer:
            if "lost" in str(answer):
                raise self._lose() from None

    def failure(self, error: Exception, doing: str) -> Exception:
        """What to raise for the library's error, unless the device is lost. It is a MemoryError if that is full."""
        self.probe()
        if isinstance(error, self.calls.OutOfMemoryError) or "not enough memory" in str(error).lower():
            return MemoryError(f"{self._name} has no memory to {doing}")
        return RuntimeError(f"{self._name} could not {doing}: {error}")

    # Submitting

    def write(self, buffer: Any, offset: int, data: Any) -> None:
        """It lands at the start of the next submit."""
        self.flush()
        try:
            self.calls.write(buffer, offset, data)
        except self.calls.Error as error:
            raise self.failure(error, "take an upload") from None

    def put_off(self, dispatches: Sequence[Dispatch]) -> None:
        """They go with the next submit."""
        self._waiting += dispatches

    def submit_soon(self, dispatches: tuple[Dispatch, ...]) -> None:
        """Submit short work, or while the device is busy anyway let it go with the next: a submit idles a GPU 14 us."""
        has_room = self._gathers and len(self._waiting) + len(dispatches) <= MAX_WAITING
        if has_room and (time.perf_counter() - self._short_time < GATHER_SECONDS or self._poll(self._short)):
            self.put_off(dispatches)
            return
        self.submit(dispatches)
        if self._gathers:
            self._request_done(self._short)
            self._short_time = time.perf_counter()

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def flush(self) -> None:
        self.check()
        if self._waiting:
            self.submit()

    def submit(
        self, dispatches: tuple[Dispatch, ...] = (), copies: tuple[Copy, ...] = (), clear: Clear | None = None
    ) -> None:
        """Clear, then dispatch, then copy."""
        self.check()
        if clear is not None:
            self.flush()
        try:
            self.calls.submit(self._encode(clear, dispatches, copies))
        except self.calls.Error as error:
            raise self.failure(error, "run a plan") from None
        self._waiting = []
        self.stats.submits += 1
        self._submits += 1
        self.spares.note_submit(dispatches, copies)
        if self._submits % IN_FLIGHT == 0:
            self._request_done(self._laps)
            self.wait_for(self._laps, leave=1)

    def _encode(self, clear: Clear | None, dispatches: tuple[Dispatch, ...], copies: tuple[Copy, ...]) -> list[Any]:
        """Command buffers for the work that is waiting, and then for this."""
        calls = self.calls
        spare = self.spares.take(dispatches, copies) if clear is None else None
        if spare is None:
            return [calls.finish(calls.record(clear, [*self._waiting, *dispatches], copies))]
        if self._waiting:
            return [calls.finish(calls.record(None, self._waiting, ())), spare]
        calls.touch()  # `finish` would have raised for a lost device, on which a submit aborts
        return [spare]

    def request_mapping(self, buffer: Any, nbytes: int, requests: Requests) -> None:
        requests.made += 1
        self.calls.request_mapping(buffer, nbytes, requests)

    def _request_done(self, requests: Requests) -> None:
        requests.made += 1
        self.calls.request_done(requests)

    # Waiting

    def _poll(self, requests: Requests) -> int:
        """How many of the requests are still unanswered."""
        self.check()
        self.calls.poll()
        return requests.unanswered()

    def wait_for(self, requests: Requests, leave: int = 0, spin_seconds: float = interrupts.SPIN_SECONDS) -> bool:
        """Wait until at most `leave` of the requests are unanswered. False means that Ctrl-C ended the wait."""
        spin_seconds = spin_seconds if self.is_hardware else 0  # a software driver needs the cores
        is_done = requests.unanswered() <= leave
        is_done = is_done or interrupts.wait_for(lambda: self._poll(requests) <= leave, spin_seconds)
        if requests.failed:
            raise self._lose()
        return is_done

    def wait(self, spin_seconds: float = interrupts.SPIN_SECONDS) -> bool:
        """Wait for all the work. False means that Ctrl-C ended the wait."""
        self.flush()
        self._request_done(self._everything)
        return self.wait_for(self._everything, spin_seconds=spin_seconds)

    def _wait_at_exit(self) -> None:
        """A software driver runs its kernels in this process, and could crash if its libraries were unloaded first."""
        deadline = time.monotonic() + (EXIT_SECONDS if self.is_hardware else float("inf"))
        with contextlib.suppress(RuntimeError), interrupts.Uninterrupted():
            self.spares.close()
            self.check()
            self._request_done(self._everything)
            interrupts.wait_for(lambda: not self._poll(self._everything) or time.monotonic() > deadline, 0)
