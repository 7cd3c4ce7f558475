"""Score-level fusion: normalize each classifier's scores, weight them and combine them by a rule."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from earmark_core.arrays import Bools, Floats, Ints
from earmark_core.fusion import measures, rules
from earmark_core.fusion.measures import Measure, NormalizedScores
from earmark_core.fusion.weights import LEARNERS, TrainingExamples
from earmark_core.numerics.optimize import OptimizeResult
from earmark_core.parameters import Parameters, bounded_field, option_field

# Plain aliases: with `type`, Pydantic would add named schemas to the OpenAPI document.
Rule = Literal["linear", "log", "majority", "plurality", "borda", "logistic", "dempster-shafer", "choquet"]
MeasureName = Literal["standard", "compatible", "exponential", "probability", "raw"]
Weighting = Literal["auto", "equal", "fisher", "exhaustive", "gradient"]

_VOTING_RULES = ("majority", "plurality")
_RANK_TERMS = {
    "majority": rules.compute_votes,
    "plurality": rules.compute_votes,
    "borda": rules.compute_borda_counts,
    "logistic": rules.compute_rank_scores,
}
_TIE_BREAK_WEIGHT = 1e-4  # maximum contribution of the scores to a vote or rank count
_MAX_MAGNITUDE = 1e30  # limit on user input, so that products and squares stay finite


@dataclass(frozen=True, kw_only=True)
class Fusion(Parameters):
    """Fusion configuration, from which a `Fuser` is built or trained. Each field describes its parameter."""

    rule: Rule = option_field("log", "Rule that combines the classifiers' scores")  # noqa: RUF009
    measure: MeasureName = option_field("standard", "Normalization that makes raw scores comparable")  # noqa: RUF009
    weighting: Weighting = option_field(  # noqa: RUF009
        "auto", "Weight estimation method; auto is gradient, or equal for voting rules and without labeled examples"
    )
    weights: tuple[float, ...] = option_field((), "Fixed weights, one per classifier, instead of learned weights")
    alpha: tuple[float, ...] = option_field((1.0,), "α of the exponential measure: one value, or one per classifier")
    interaction: float = bounded_field(
        10.0,
        -0.99,
        1000,
        "λ of the Choquet integral: above 0 is conjunctive (AND-like), below 0 is disjunctive (OR-like)",
    )
    shortlist: int = bounded_field(
        0, 0, 1000, "Fuse only the speakers in the top N of at least one classifier; 0 keeps all"
    )

    def __post_init__(self) -> None:
        if self.weights and not (all(0 <= weight <= _MAX_MAGNITUDE for weight in self.weights) and any(self.weights)):
            raise ValueError(f"weights must be from 0 to {_MAX_MAGNITUDE:g}, and not all 0, got {self.weights}")
        if not all(0 < alpha <= _MAX_MAGNITUDE for alpha in self.alpha):
            raise ValueError(f"alpha must be above 0 and at most {_MAX_MAGNITUDE:g}, got {self.alpha}")
        if self.weights and self.weighting not in ("auto", "equal"):
            raise ValueError(f"set either weights or weighting='{self.weighting}', not both")
        if self.rule == "logistic" and (self.weights or self.weighting not in ("auto", "gradient")):
            raise ValueError(
                "rule='logistic' learns its own weights: weights must be empty and weighting 'auto' or 'gradient', "
                f"got weights={self.weights} and weighting='{self.weighting}'"
            )
        if self.measure == "raw" and self.rule in ("log", "dempster-shafer", "choquet"):
            raise ValueError(f"rule='{self.rule}' requires probabilities; with measure='raw', use rule='linear'")

    def build_untrained_fuser(self, n_classifiers: int) -> Fuser:
        """Build a fuser without labeled examples.

        Parameters
        ----------
        n_classifiers : int

        Raises
        ------
        ValueError
            If `rule`, `measure` or `weighting` requires training, or `weights` or `alpha` has the wrong length.
        """
        for parameter, value in (("rule", self.rule), ("measure", self.measure), ("weighting", self.weighting)):
            if value == "compatible" or value in LEARNERS:
                raise ValueError(f"{parameter}='{value}' requires labeled examples")
        return self._build_initial_fuser(np.empty((n_classifiers, 0, 0)), np.empty((0, 0), bool))

    def fit(self, scores: Floats, target_indices: Ints) -> Fuser:
        """Fit the measure and the weights. Without any target score, learned weights are equal.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, n_trials, n_speakers)
            Held-out scores, NaN where a speaker was not scored.
        target_indices : ndarray of shape (n_trials,)
            Column of each trial's target speaker, or -1 for an impostor.

        Returns
        -------
        Fuser
        """
        scores, target_indices = np.asarray(scores, float), np.asarray(target_indices)
        if scores.ndim != 3 or 0 in scores.shape[::2] or target_indices.shape != scores.shape[1:2]:
            raise ValueError(
                "scores must have shape (n_classifiers >= 1, n_trials, n_speakers >= 1) and target_indices shape "
                f"(n_trials,), got {scores.shape} and {target_indices.shape}"
            )
        invalid_indices = target_indices[(target_indices < -1) | (target_indices >= scores.shape[2])]
        if invalid_indices.size:
            raise ValueError(f"target_indices must be -1 or from 0 to {scores.shape[2] - 1}, got {invalid_indices[0]}")
        _check_magnitude(scores[~np.isnan(scores)])
        columns, is_scored = np.arange(scores.shape[2]), ~np.isnan(scores.sum(axis=0))
        is_usable_trial = is_scored.any(axis=1)
        scores = np.where(is_scored, scores, np.nan)[:, is_usable_trial]
        is_target = target_indices[is_usable_trial, None] == columns
        fuser = self._build_initial_fuser(scores, is_target)
        if self._learner_name not in LEARNERS:
            return fuser
        comparable = self.rule in _RANK_TERMS or self.measure in ("standard", "compatible")
        terms = self.compute_terms(scores, fuser.measure(scores, columns))
        examples = TrainingExamples.from_terms(terms, is_target, comparable=comparable)
        if examples is None:
            return fuser
        weight_fit = LEARNERS[self._learner_name](examples)
        coefficients = weight_fit.coefficients * examples.scales
        if (total := float(coefficients.sum())) == 0:  # no classifier is better than chance
            return fuser
        return replace(
            fuser,
            weights=coefficients / total,
            logit=(weight_fit.intercept, total),
            optimize_result=weight_fit.optimize_result,
        )

    def compute_terms(self, scores: Floats, normalized_scores: NormalizedScores) -> Floats:
        """Compute the terms of the rule's weighted sum.

        `dempster-shafer` and `choquet` are not sums; they use the terms, and so the weights, of the linear pool.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, ..., n_speakers)
        normalized_scores : NormalizedScores
            The measure's output for `scores`.

        Returns
        -------
        ndarray of shape (n_classifiers, ..., n_speakers)
        """
        if self.rule in _RANK_TERMS:
            return _RANK_TERMS[self.rule](scores)
        return normalized_scores.log_values if self.rule == "log" else normalized_scores.values

    @property
    def _learner_name(self) -> str:
        if self.rule == "logistic":
            return "logistic"
        if self.weighting == "auto":
            return "equal" if self.weights or self.rule in _VOTING_RULES else "gradient"
        return self.weighting

    def _build_initial_fuser(self, scores: Floats, is_target: Bools) -> Fuser:
        n_classifiers = len(scores)
        if n_classifiers == 0:
            raise ValueError("n_classifiers must be at least 1, got 0")
        weights = np.array(self.weights or [1.0] * n_classifiers, float)
        if len(weights) != n_classifiers:
            raise ValueError(f"weights has {len(weights)} values for {n_classifiers} classifiers")
        if len(self.alpha) not in (1, n_classifiers):
            raise ValueError(f"alpha has {len(self.alpha)} values for {n_classifiers} classifiers")
        return Fuser(self, self._fit_measure(scores, is_target), weights / weights.sum())

    def _fit_measure(self, scores: Floats, is_target: Bools) -> Measure:
        match self.measure:
            case "standard":
                return measures.ZScoreMeasure.fit(scores)
            case "compatible":
                return measures.CompatibleMeasure.fit(scores, is_target)
            case "exponential":
                return measures.ExponentialMeasure(np.array(self.alpha, float))
            case "probability":
                return measures.use_probability_scores
            case "raw":
                return measures.use_raw_scores


@dataclass(frozen=True, eq=False)
class Fuser:
    """A fusion rule with its fitted measure and weights.

    Parameters
    ----------
    config : Fusion
    measure : Measure
    weights : ndarray of shape (n_classifiers,)
        Non-negative, with sum 1.
    logit : tuple of float
        The logistic rule's intercept α and the sum of its coefficients β.
    optimize_result : OptimizeResult or None
        Loss curve and stop reason of gradient training.
    """

    config: Fusion
    measure: Measure
    weights: Floats
    logit: tuple[float, float] = (0.0, 1.0)
    optimize_result: OptimizeResult | None = None

    def __call__(self, scores: Floats, columns: Ints | None = None) -> Floats:
        """Fuse the scores of one probe.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, n_speakers)
        columns : ndarray of shape (n_speakers,), optional
            Each speaker's column in the training trials, or -1 (the default) for a speaker who has none.

        Returns
        -------
        ndarray of shape (n_speakers,)
            Finite scores; higher is better.
        """
        scores = self._validate_scores(scores)
        columns = np.full(scores.shape[1], -1) if columns is None else np.asarray(columns)
        normalized_scores = NormalizedScores(*(part[:, 0] for part in self.measure(scores[:, None], columns)))
        if not self.config.shortlist:
            return self._combine_scores(scores, normalized_scores)
        is_shortlisted = rules.select_shortlist(scores, self.config.shortlist)
        # Excluded speakers tie for the last rank of every classifier.
        fused = self._combine_scores(np.where(is_shortlisted, scores, -2 * _MAX_MAGNITUDE), normalized_scores)
        min_score = fused[is_shortlisted].min()
        excluded_scores = min_score - (1 + abs(min_score)) * (2 - self._compute_tie_breaker(normalized_scores))
        return np.where(is_shortlisted, fused, excluded_scores)

    def should_abstain(self, scores: Floats) -> bool:
        """Return whether the rule is `majority` and no speaker has more than half of the weighted votes.

        Calling the fuser ranks the speakers in either case.

        Parameters
        ----------
        scores : ndarray of shape (n_classifiers, n_speakers)
        """
        if self.config.rule != "majority":
            return False
        return bool(np.max(self.weights @ rules.compute_votes(self._validate_scores(scores))) <= 0.5 + 1e-9)

    def _combine_scores(self, scores: Floats, normalized_scores: NormalizedScores) -> Floats:
        rule, terms = self.config.rule, self.config.compute_terms(scores, normalized_scores)
        if rule == "dempster-shafer":
            return rules.combine_dempster_shafer(terms, self.weights)
        if rule == "choquet":
            return rules.compute_choquet_integral(terms, self.weights, self.config.interaction)
        pooled = self.weights @ terms
        if rule == "logistic":
            pooled = self.logit[0] + self.logit[1] * pooled
        if rule in _RANK_TERMS:
            return pooled + _TIE_BREAK_WEIGHT * self._compute_tie_breaker(normalized_scores)
        return pooled

    def _compute_tie_breaker(self, normalized_scores: NormalizedScores) -> Floats:
        """Map the log pool monotonically to the interval (0, 1)."""
        return np.arctan(self.weights @ normalized_scores.log_values) / np.pi + 0.5

    def _validate_scores(self, scores: Floats) -> Floats:
        scores = np.asarray(scores, float)
        if scores.ndim != 2 or len(scores) != len(self.weights) or not scores.size:
            raise ValueError(f"scores must have shape ({len(self.weights)}, n_speakers >= 1), got {scores.shape}")
        _check_magnitude(scores)
        return scores


def _check_magnitude(scores: Floats) -> None:
    invalid_scores = scores[~(np.abs(scores) <= _MAX_MAGNITUDE)]  # includes NaN
    if invalid_scores.size:
        raise ValueError(
            f"scores must be numbers from {-_MAX_MAGNITUDE:g} to {_MAX_MAGNITUDE:g}, got {invalid_scores[0]:g}"
        )
