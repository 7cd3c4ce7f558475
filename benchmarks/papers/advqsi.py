"""Chapter 5 of the thesis (Table 8, Figures 24 to 26), and an ablation of Earmark's changes to ADVQSI."""

from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.papers import paper_results
from benchmarks.papers.intervals import format_accuracy, format_error_reduction
from benchmarks.papers.sweeps import CHAPTER_4_DVQSI
from benchmarks.reporting import format_table, publish_results
from tests.harness.experiments import CHANNELS, Experiment
from tests.harness.paths import DOCS_DIRECTORY

COMPARISON_COLUMNS = ["Landline", "Fewer errors", "Mobile", "Fewer errors"]
ABLATIONS: dict[str, Any] = {
    "gamma": 0,
    "similarity": "difference",
    "level": False,
    "n_channels": 0,
    "degraded": False,
    "centre_scores": False,
}


def _format_comparison(experiment: Experiment, baseline: Experiment) -> list[str]:
    cells = []
    for channel in CHANNELS:
        scores = experiment.score_channel(channel)
        cells.append(format_accuracy(scores))
        cells.append("" if experiment == baseline else format_error_reduction(scores, baseline.score_channel(channel)))
    return cells


def reproduce_chapter_5() -> None:
    experiments = {name: Experiment.from_method(name, preset="paper") for name in paper_results.TABLE_8}
    experiments["dvqsi"] = Experiment.from_method("dvqsi", **CHAPTER_4_DVQSI)
    baseline_accuracy, rows = paper_results.TABLE_8["vq"], []
    for name, paper_accuracy in paper_results.TABLE_8.items():
        paper_reduction = 100 * (paper_accuracy - baseline_accuracy) / (100 - baseline_accuracy)
        paper_cells = [f"*{paper_accuracy}*", "" if name == "vq" else f"*{paper_reduction:.0f}*"]
        rows.append([f"`{name}`", *paper_cells, *_format_comparison(experiments[name], experiments["vq"])])
    publish_results("thesis-table-8", format_table(["Method", "*Thesis*", "*Fewer errors*", *COMPARISON_COLUMNS], rows))
    _plot_convergence(experiments["advqsi"])


def _plot_convergence(experiment: Experiment) -> None:
    report = experiment.model.report
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    titles = {
        "mean_weights": "Figure 24: mean weights",
        "cost": "Figure 25: cost J",
        "mean_margin": "Figure 26: mean margin",
    }
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        lines = axes.plot(report["iteration"], report[name])
        axes.set(title=title, xlabel="Iteration")
        if len(lines) > 1:
            axes.legend(lines, map(str, range(1, len(lines) + 1)), title="Subspace", ncols=2, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "earmark"}):  # a small, reproducible file
        figure.savefig(DOCS_DIRECTORY / "images/advqsi-convergence.svg", metadata={"Date": None, "Creator": None})


def run_ablations() -> None:
    vq = Experiment.from_method("vq")
    lar = Experiment.from_method("vq:lar")
    experiments = {
        "`vq`": vq,
        "`vq`, `codebook_size` 128": Experiment.from_method("vq", codebook_size=128),
        "**`advqsi`**": Experiment.from_method("advqsi"),
    }
    experiments |= {
        f"`advqsi`, `{key}` {value}".lower(): Experiment.from_method("advqsi", **{key: value})
        for key, value in ABLATIONS.items()
    }
    rows = [[label, *_format_comparison(experiment, vq)] for label, experiment in experiments.items()]
    rows += [
        ["`vq:lar`", *_format_comparison(lar, lar)],
        ["**`advqsi:lar`**", *_format_comparison(Experiment.from_method("advqsi:lar"), lar)],
    ]
    publish_results("advqsi-against-vq", format_table(["Method", *COMPARISON_COLUMNS], rows))
