"""The detection error trade-off (DET) plot, on probit axes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

from earmark.cli.metrics import EvaluationMetrics
from earmark.cli.output import escape_unprintable
from earmark_core.decision.error_rates import compute_det_curve

AXIS_MARKS_PERCENT = np.array([0.01, 0.1, 0.5, 1, 2, 5, 10, 20, 40, 60, 80])


def plot_det(conditions: Mapping[str, EvaluationMetrics], title: str, output_path: Path) -> None:
    figure = Figure(figsize=(6, 6), dpi=150, layout="constrained")
    axes = figure.subplots()
    axis_positions = ndtri(AXIS_MARKS_PERCENT / 100)
    limits = (axis_positions[0], axis_positions[-1])
    lines, labels = [], []
    for name, metrics in conditions.items():
        # Rates of 0 and 1 map to infinity, so they are clipped to the axis limits.
        curve = np.clip(ndtri(compute_det_curve(metrics.target_scores, metrics.impostor_scores)), *limits)
        lines += axes.plot(*curve, clip_on=False)
        labels.append(f"{escape_unprintable(name)}: EER {metrics.summarize_rates()['eer']['rate']:.1%}")
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(axis_positions, [f"{percent:g}" for percent in AXIS_MARKS_PERCENT])
    axes.set(xlim=limits, ylim=limits, xlabel="False matches per claim (%)", ylabel="Misses (%)", title=title)
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, labels, loc="upper right").get_texts():
        text.set_parse_math(False)
    figure.savefig(output_path)
