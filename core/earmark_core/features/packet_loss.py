"""Packet loss concealment: short runs of a constant value inside a signal are replaced by waveform substitution.

A jitter buffer fills a lost packet with zeros or with its codec's silence. Each such gap is filled by repeating the
pitch period before it and the one after it, with a cross-fade: a two-sided form of ITU-T G.711 Appendix I.
"""

import numpy as np

from earmark_core.arrays import Floats, Ints

MIN_GAP_MS, MAX_GAP_MS = 9, 125  # a longer run is a pause
EDGE_MS = 5  # the signal on each side of a gap must be active for this duration
MIN_EDGE_STEPS = 12  # an active signal's peak-to-peak amplitude, in quantization steps
CONTEXT_MS = 30
MIN_PERIOD_MS, MAX_PERIOD_MS = 2.5, 15
MIN_PENDING_SAMPLES = 4  # a shorter run at the end of a block occurs by chance, and is not delayed
_PITCH_SEARCH_RATE_HZ = 8000


class PacketLossConcealer:
    """Conceals the gaps of one channel, block by block. Samples outside the gaps are never changed.

    Parameters
    ----------
    rate_hz : int
        The source's sample rate. Resampling must follow concealment, because it smears the gaps.

    Attributes
    ----------
    n_concealed_samples : int
        The total length of the gaps so far.
    """

    def __init__(self, rate_hz: int) -> None:
        self._rate_hz = rate_hz
        self._history: Floats = np.empty(0, np.float32)  # the last samples returned
        self._pending: Floats = np.empty(0, np.float32)
        self.n_concealed_samples = 0

    def conceal_block(self, samples: Floats, *, is_last: bool) -> Floats:
        """Return the next samples of the concealed signal.

        Parameters
        ----------
        samples : ndarray of shape (n_samples,)
        is_last : bool
            Unless true, a possible gap at the end of `samples` is delayed until the signal after it arrives.

        Returns
        -------
        ndarray of shape (n_output_samples,)
        """
        signal = np.concatenate([self._history, self._pending, samples])
        output_start, output_end = len(self._history), len(signal)
        context, edge = self._count_samples(CONTEXT_MS), self._count_samples(EDGE_MS)
        starts, ends = _find_constant_runs(signal)
        is_long = ends - starts >= self._count_samples(MIN_GAP_MS)
        is_candidate = (is_long | (ends == len(signal))) & (ends - starts <= self._count_samples(MAX_GAP_MS))
        is_candidate &= (starts >= edge) & (starts > output_start - MIN_PENDING_SAMPLES)
        for start, end in zip(starts[is_candidate].tolist(), ends[is_candidate].tolist(), strict=True):
            if not _is_active(signal[start - edge : start]):
                continue
            if end + context > len(signal) and not is_last:
                output_end = max(start, output_start)
                break
            if end + edge <= len(signal) and _is_active(signal[end : end + edge]):
                later = slice(*np.searchsorted(starts, [end, end + context]))
                context_end = starts[later][is_long[later]].min(initial=end + context)
                before, after = signal[max(0, start - context) : start], signal[end : max(context_end, end + edge)]
                signal[start:end] = self._interpolate_gap(before, after, end - start)
                self.n_concealed_samples += end - start
        self._history = signal[max(0, output_end - context - MIN_PENDING_SAMPLES) : output_end].copy()
        self._pending = signal[output_end:].copy()
        return signal[output_start:output_end]

    def _count_samples(self, duration_ms: float) -> int:
        return round(duration_ms * self._rate_hz / 1000)

    def _interpolate_gap(self, before: Floats, after: Floats, n_samples: int) -> Floats:
        forward = self._repeat_last_period(before, n_samples)
        backward = self._repeat_last_period(after[::-1], n_samples)[::-1]
        return forward + (backward - forward) * (np.arange(0.5, n_samples) / n_samples)

    def _repeat_last_period(self, samples: Floats, n_samples: int) -> Floats:
        """Extrapolate at the lag that maximizes the normalized correlation with the end of `samples`."""
        stride = max(1, self._rate_hz // _PITCH_SEARCH_RATE_HZ)
        reversed_samples = samples[::-stride].astype(float)
        min_lag = self._count_samples(MIN_PERIOD_MS) // stride
        max_lag = min(self._count_samples(MAX_PERIOD_MS) // stride, 2 * len(reversed_samples) // 3)
        template = reversed_samples[: min(max_lag, len(reversed_samples) - max_lag)]
        lagged = reversed_samples[min_lag : max_lag + len(template)]
        energies = np.correlate(lagged**2, np.ones(len(template)))
        lag = min_lag + int(np.argmax(np.correlate(lagged, template) / np.sqrt(energies + 1e-30)))
        return np.resize(samples[-lag * stride :], n_samples)


def _find_constant_runs(samples: Floats) -> tuple[Ints, Ints]:
    """Return the start and end indices of the runs of at least `MIN_PENDING_SAMPLES` equal samples."""
    is_repeat = np.zeros(len(samples) + 1, bool)
    np.equal(samples[1:], samples[:-1], out=is_repeat[1:-1])
    starts, last_indices = np.flatnonzero(is_repeat[1:] != is_repeat[:-1]).reshape(-1, 2).T
    is_run = last_indices + 1 - starts >= MIN_PENDING_SAMPLES
    return starts[is_run], last_indices[is_run] + 1


def _is_active(samples: Floats) -> bool:
    """Return whether `samples` span many quantization steps. A fainter signal has constant runs without any loss."""
    levels = np.unique(samples)
    return len(levels) > MIN_EDGE_STEPS // 2 and bool(levels[-1] - levels[0] >= MIN_EDGE_STEPS * np.diff(levels).min())
