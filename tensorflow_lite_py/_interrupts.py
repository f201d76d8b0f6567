"""Makes Ctrl-C wait for the end of a block.

An update gives its old buffers to XLA before it has the new ones. An exception in between would
leave a Variable with neither, or its optimizer's state a step behind. Python raises such exceptions
only from signal handlers, so the handlers are set aside, and called afterwards.
"""

# The `signal` module wraps these in conversions to enums, which cost more than a small step does.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from types import FrameType

# Ctrl-C, a scheduler's notice, and a timer.
_SIGNALS = [
    getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, name)
]


class Uninterrupted:
    __slots__ = ("_arrived", "_handlers", "_open")

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._open = False
        if threading.current_thread() is threading.main_thread():  # no other runs a handler
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler) and not (type(handler) is Uninterrupted and handler._open):
                    self._handlers[number] = handler
                    _signal.signal(number, self)
        self._open = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._open:
            self._arrived[number] = frame
        else:  # the block is only starting or ending, and may now never put this one back
            _signal.signal(number, self._handlers[number])
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        self._open = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._arrived.items():
            self._handlers[number](number, frame)
