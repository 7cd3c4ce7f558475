"""Supervision of forked service processes. Because of the GIL, threads alone scale to only about two cores."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from prometheus_client.multiprocess import mark_process_dead

from earmark.cli.exit_codes import install_exit_signal_handlers

log = logging.getLogger(__name__)
RESTART_DELAY_S = 0.5

type ProcessTarget = Callable[[], object]


def supervise_processes(targets: Sequence[ProcessTarget], listener: socket.socket) -> None:
    """Run each target in its own process, and restart it if it exits, until SIGINT or SIGTERM.

    The caller must have no other threads running, because the processes are forked.
    """
    install_exit_signal_handlers()
    targets_by_process: dict[BaseProcess, ProcessTarget] = {}
    try:
        for target in targets:
            targets_by_process[_fork_process(target)] = target
        while wait([process.sentinel for process in targets_by_process]):
            for exited_process in [process for process in targets_by_process if not process.is_alive()]:
                log.error("Process %s exited with code %s; restarting it", exited_process.pid, exited_process.exitcode)
                mark_process_dead(exited_process.pid)  # type: ignore[no-untyped-call]
                time.sleep(RESTART_DELAY_S)
                target = targets_by_process.pop(exited_process)
                targets_by_process[_fork_process(target)] = target
    finally:
        listener.close()
        for process in targets_by_process:
            process.terminate()
        for process in targets_by_process:
            process.join()


def _fork_process(target: ProcessTarget) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=_run_child, args=[target])
    process.start()
    return process


def _run_child(target: ProcessTarget) -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    target()
