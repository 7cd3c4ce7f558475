"""Linear and dynamic time warping (thesis 2.3.2)."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from earmark_core.arrays import Floats, Frames, Ints

# The slope weight m(k), as a function of a step's lengths along the template (x) and the probe (y).
_SLOPE_WEIGHTS: dict[str, Callable[[int, int], int]] = {
    "a": min,
    "b": max,
    "c": lambda x, y: x,
    "d": lambda x, y: x + y,
}


def resample_frames(frames: Frames, n_frames: int) -> Frames:
    """Warp linearly to `n_frames`. Each output frame is the mean of the input over its time interval.

    Parameters
    ----------
    frames : ndarray of shape (n_input_frames, n_features)
    n_frames : int

    Returns
    -------
    ndarray of shape (n_frames, n_features)
        float32.
    """
    edges = np.linspace(0, len(frames), n_frames + 1)
    frame_indices = np.minimum(edges.astype(int), len(frames) - 1)
    excess = (frame_indices + 1 - edges)[:, None] * frames[frame_indices]
    cumulative_sums = np.cumsum(frames, axis=0, dtype=np.float64)[frame_indices] - excess
    return (np.diff(cumulative_sums, axis=0) * n_frames / len(frames)).astype(np.float32)


def compute_dtw(
    distances: Floats,
    slope_weight: Literal["a", "b", "c", "d"],
    skip_cost: float | None = None,
    *,
    backtrack: bool = False,
) -> tuple[Floats, Ints]:
    """Align a batch of template and probe pairs by dynamic time warping.

    The steps are (1, 1), (1, 2) and (2, 1). A long step divides its weight between its intermediate and final cells.

    Parameters
    ----------
    distances : ndarray of shape (n_template_frames, n_probe_frames, n_pairs)
        Local distances.
    slope_weight : {"a", "b", "c", "d"}
        Weight of a step (x, y): min(x, y), max(x, y), x or x + y.
    skip_cost : float, optional
        Cost of leaving a probe frame unaligned, such as noise between words. By default none can be skipped.
    backtrack : bool
        Whether to compute `alignment`.

    Returns
    -------
    costs : ndarray of shape (n_pairs,)
        The normalized distance d(X, Y); infinite if no path exists.
    alignment : ndarray of shape (n_template_frames, n_pairs)
        Probe frame index of each template frame. It has no rows unless `backtrack` is true.
    """
    n_rows, n_columns, n_pairs = distances.shape
    weight, skip = _SLOPE_WEIGHTS[slope_weight], skip_cost or 0.0
    # Two rows and columns of padding precede the sequences. `skip_cost` is added for every probe frame at the end and
    # subtracted for each aligned one, which reduces skipping to a running minimum.
    local_distances = np.pad(distances, ((2, 0), (2, 0), (0, 0)))
    cumulative_costs = np.full_like(local_distances, np.inf)
    cumulative_costs[1, 1 : 2 if skip_cost is None else None] = 0

    def compute_step_costs(i: int, select_column: Callable[[Floats, int], Floats]) -> list[Floats]:
        current_distance = select_column(local_distances[i], 0)
        return [
            select_column(cumulative_costs[i - 1], 1) + (weight(1, 1) * current_distance - skip),
            select_column(cumulative_costs[i - 1], 2)
            + (weight(1, 2) / 2 * (select_column(local_distances[i], 1) + current_distance) - 2 * skip),
            select_column(cumulative_costs[i - 2], 1)
            + (weight(2, 1) / 2 * (select_column(local_distances[i - 1], 0) + current_distance) - skip),
        ]

    for i in range(2, n_rows + 2):
        diagonal_cost, horizontal_cost, vertical_cost = compute_step_costs(
            i, lambda row, offset: row[2 - offset : len(row) - offset]
        )
        np.minimum(np.minimum(diagonal_cost, horizontal_cost), vertical_cost, out=cumulative_costs[i, 2:])
        if skip_cost is not None:
            np.minimum.accumulate(cumulative_costs[i], out=cumulative_costs[i])

    alignment, pairs = np.empty((n_rows * backtrack, n_pairs), int), np.arange(n_pairs)
    column, is_mid_step = np.full(n_pairs, n_columns + 1), np.zeros(n_pairs, bool)  # midway through a (2, 1) step
    for i in range(len(alignment) + 1, 1, -1):
        if skip_cost is not None:
            column_before_skip = (cumulative_costs[i] == cumulative_costs[i, column, pairs]).argmax(axis=0)
            column = np.where(is_mid_step, column, column_before_skip)
        alignment[i - 2] = column - 2
        steps = np.argmin(compute_step_costs(i, lambda row, offset: row[column - offset, pairs]), axis=0)  # noqa: B023
        steps[is_mid_step] = 0
        column, is_mid_step = column - np.array([1, 2, 0])[steps], steps == 2
    return (cumulative_costs[-1, -1] + skip * n_columns) / weight(n_rows, n_columns), alignment
