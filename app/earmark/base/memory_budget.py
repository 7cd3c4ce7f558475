"""Accounting of the memory that uploads hold in one process, both encoded and decoded."""

import threading
from contextvars import ContextVar
from typing import Literal

from earmark.base.executor import make_overloaded_error

type AudioForm = Literal["encoded", "decoding", "decoded"]

CALL_RESERVE_BYTES = 160 * 2**20  # for calls, even when bulk uploads exhaust the budget; ten wideband minutes fit
SMALL_DECODE_BYTES = 8 * 2**20  # a request of this size is decoded even when large uploads exhaust the budget
NEGLIGIBLE_FRACTION = 1 / 16  # of the budget


class MemoryBudget:
    """The bytes that all requests hold, and the part of them that calls hold."""

    def __init__(self) -> None:
        self.used_bytes = self.call_bytes = 0
        self.lock = threading.Lock()


class MemoryReservation:
    """One request's part of a `MemoryBudget` of `max_bytes`. Thread-safe."""

    def __init__(self, budget: MemoryBudget, max_bytes: int, *, is_call: bool) -> None:
        self._budget, self._max_bytes, self._is_call = budget, max_bytes, is_call
        self._bytes_by_form: dict[AudioForm, int] = {}

    @property
    def is_over_budget(self) -> bool:
        is_within_reserve = self._is_call and self._budget.call_bytes <= CALL_RESERVE_BYTES
        return self._budget.used_bytes > self._max_bytes and not is_within_reserve

    def get_bytes(self, form: AudioForm) -> int:
        return self._bytes_by_form.get(form, 0)

    def set_bytes(self, form: AudioForm, byte_count: int) -> None:
        with self._budget.lock:
            added_bytes = byte_count - self.get_bytes(form)
            self._budget.used_bytes += added_bytes
            self._budget.call_bytes += added_bytes if self._is_call else 0
            self._bytes_by_form[form] = byte_count

    def reserve_for_decoding(self, byte_count: int) -> None:
        """Raise `overloaded` if the budget is exhausted, unless this request is small or a retry could not succeed."""
        self.set_bytes("decoding", byte_count)
        own_bytes = sum(self._bytes_by_form.values())
        is_alone = self._budget.used_bytes - own_bytes <= NEGLIGIBLE_FRACTION * self._max_bytes
        if self.is_over_budget and own_bytes > SMALL_DECODE_BYTES and not is_alone:
            self.set_bytes("decoding", 0)
            raise make_overloaded_error()

    def release(self) -> None:
        for form in list(self._bytes_by_form):
            self.set_bytes(form, 0)


current_reservation: ContextVar[MemoryReservation | None] = ContextVar("current_reservation", default=None)
