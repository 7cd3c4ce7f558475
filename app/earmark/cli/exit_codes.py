"""Exit codes, as documented in docs/cli.md."""

import signal
import sys
from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNAVAILABLE = 3
    NO_MATCH = 4


class CommandError(Exception):
    """Ends the command with a message and no traceback."""

    def __init__(self, code: ExitCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def install_exit_signal_handlers() -> None:
    """Raise SystemExit on SIGTERM and SIGHUP, so that they run the same cleanup as Ctrl-C."""
    for signal_name in ("SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, signal_name, None)
        if signal_number and signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
