"""Holding back Ctrl-C for the moment in which a plan's results replace the values that it overwrote."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """A context in which Ctrl-C waits for the end. Only the main thread ever sees one."""

    def __init__(self, needed: bool) -> None:
        self._needed = needed and threading.current_thread() is threading.main_thread()
        self._handler: Any = None
        self._arrived = False

    def _note(self, _signal: int, _frame: FrameType | None) -> None:
        self._arrived = True

    def __enter__(self) -> None:
        if self._needed and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._arrived:
                self._handler(signal.SIGINT, None)
