"""The path on which a SIP message arrived, and on which messages return to its sender."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from earmark.streaming.siprec.messages import Address

T1_S, T2_S = 0.5, 4  # the first and the longest retransmission interval (RFC 3261 §17.1.1.1)
TRANSACTION_TIMEOUT_S = 64 * T1_S


@dataclass
class Flow:
    transport: Literal["UDP", "TCP", "TLS"]
    peer: Address
    send_to: Callable[[bytes, Address], None]  # a connection ignores the address
    is_trusted: bool  # identified by its address, its certificate or an earlier request on the connection

    @property
    def host(self) -> str:
        return self.peer[0]

    def send_message(self, data: bytes) -> None:
        self.send_to(data, self.peer)


class Retransmitter:
    """Sends a message again with exponential backoff, until `cancel` or `TRANSACTION_TIMEOUT_S`."""

    def __init__(self, flow: Flow, data: bytes, on_timeout: Callable[[], object]) -> None:
        self._flow, self._data = flow, data
        self._loop = asyncio.get_running_loop()
        self._retry_timer = self._loop.call_later(T1_S, self._retransmit_message, T1_S)
        self._timeout_timer = self._loop.call_later(TRANSACTION_TIMEOUT_S, self._handle_timeout, on_timeout)

    def cancel(self) -> None:
        self._retry_timer.cancel()
        self._timeout_timer.cancel()

    def _retransmit_message(self, interval_s: float) -> None:
        self._flow.send_message(self._data)
        interval_s = min(2 * interval_s, T2_S)
        self._retry_timer = self._loop.call_later(interval_s, self._retransmit_message, interval_s)

    def _handle_timeout(self, on_timeout: Callable[[], object]) -> None:
        self.cancel()
        on_timeout()
