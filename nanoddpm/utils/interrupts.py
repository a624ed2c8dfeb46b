"""Signals that ask a run to stop. They are deferred, so that the step can end and be saved."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import current_thread, main_thread

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each platform has some of them


@dataclass
class Interrupt:
    signal_number: int = 0  # 0 until a signal arrives

    def record_signal(self, signal_number: int, _frame: object = None) -> None:
        self.signal_number = signal_number

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Record the stop signals, except those that the process ignores, as under nohup."""
        with ExitStack() as stack:
            if current_thread() is main_thread():
                for number in signal.Signals:
                    is_ignored = signal.getsignal(number) in (signal.SIG_IGN, None)
                    if number.name in STOP_SIGNALS and not is_ignored:
                        previous_handler = signal.signal(number, self.record_signal)
                        stack.callback(signal.signal, number, previous_handler)
            yield
