import pytest

from earmark.cli.metrics import Probe, compute_metrics


def make_probe(caller, identified_speaker, **scores):
    candidates = [{"speaker": name, "score": scores[name]} for name in sorted(scores, key=scores.get, reverse=True)]
    return Probe(caller, {"speaker": identified_speaker, "candidates": candidates})


def test_each_error_type_is_counted():
    probes = [
        make_probe("ana", "ana", ana=9, ben=0),
        make_probe("ana", None, ana=3, ben=1),
        make_probe("ben", "ana", ana=8, ben=7),
        Probe("ben", None),
        make_probe(None, "ben", ana=2, ben=6),
        make_probe(None, None, ana=-1, ben=-2),
    ]
    summary = compute_metrics(probes, ["ana", "ben"]).summarize_rates()
    eer = summary.pop("eer")
    assert {name: (metric["count"], metric["total"]) for name, metric in summary.items()} == {
        "accuracy": (2, 4),
        "refused": (3, 4),
        "misnamed": (1, 4),
        "admitted": (1, 2),
        "unusable": (1, 6),
    }
    assert eer["rate"] == pytest.approx(0.25)  # at threshold 3, FRR is 1/4 and FAR is 2/8
    assert eer["interval"][0] < 0.25 < eer["interval"][1]


def test_rates_without_trials_are_omitted():
    summary = compute_metrics([make_probe("ana", "ana", ana=9)], ["ana"]).summarize_rates()
    assert summary.keys() == {"accuracy", "refused", "misnamed", "unusable"}
