"""The base class of the discrete and continuous hidden Markov models (thesis 2.3.3, survey 4.6)."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, Ints
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, stack_arrays
from earmark_core.numerics.em import EmResult, summarize_em_results
from earmark_core.numerics.kmeans import quantize_frames, train_lbg_codebook
from earmark_core.numerics.markov import (
    EmissionModel,
    compute_forward_log_likelihood,
    decode_viterbi,
    make_ergodic_chain,
    make_left_to_right_chain,
    train_baum_welch,
)
from earmark_core.parameters import bounded_field, option_field

_SEGMENT_FRAMES = 50  # text-independent speech is split into segments, which are trained as a batch
_STATES_PER_BLOCK = 512


@dataclass(frozen=True, kw_only=True)
class HiddenMarkov(Classifier):
    """One HMM per speaker, scored by log-likelihood in nats per frame. Subclasses define the emissions.

    Parameters
    ----------
    topology : {"ergodic", "left-to-right"}
    n_states, max_steps : int
        States per speaker, and the Baum–Welch iteration limit.
    scoring : {"forward", "viterbi"}
    degraded : bool
        Whether to also train on augmented clips.
    """

    topology: Literal["ergodic", "left-to-right"] = option_field(
        "ergodic", "Transition structure; left-to-right suits a passphrase"
    )
    n_states: int = bounded_field(8, 1, 32, "Hidden states per speaker")
    scoring: Literal["forward", "viterbi"] = option_field("forward", "Sum over all state paths, or use the best path")
    max_steps: int = bounded_field(6, 1, 50, "Maximum number of Baum–Welch iterations")
    degraded: bool = option_field(True, "Also train on augmented clips")

    @abstractmethod
    def fit_background_model(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Arrays:
        """Fit the arrays that all speakers' emission models share.

        Parameters
        ----------
        enrollments : sequence of EnrollmentFeatures
            One entry per speaker.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        dict of str to ndarray
        """

    @abstractmethod
    def initialize_emissions(
        self, background_model: Arrays, frames: Frames, states: Ints
    ) -> tuple[Arrays, EmissionModel]:
        """Initialize one speaker's emission model from an initial state assignment.

        Parameters
        ----------
        background_model : dict of str to ndarray
            `Model.background_model` of a fitted model.
        frames : ndarray of shape (n_frames, n_features)
        states : ndarray of shape (n_frames,)
            Initial state index of each frame.

        Returns
        -------
        parameters : dict of str to ndarray
            Initial emission parameters.
        emission_model : EmissionModel
            Evaluates and re-estimates the parameters on `frames`.
        """

    @abstractmethod
    def build_log_emitter(self, background_model: Arrays, block: Arrays) -> Callable[[Frames], Floats]:
        """Build a function that computes log emission likelihoods for a block of speakers.

        Parameters
        ----------
        background_model : dict of str to ndarray
            `Model.background_model` of a fitted model.
        block : dict of str to ndarray
            Stacked speaker models.

        Returns
        -------
        callable
            Maps (n_frames, n_features) frames to (n_frames, n_speakers, n_states) log-likelihoods.
        """

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        background_model = self.fit_background_model(enrollments, rng)
        em_results = [self._fit_speaker_hmm(background_model, enrollment) for enrollment in enrollments]
        return Model(
            background_model, [em_result.parameters for em_result in em_results], summarize_em_results(em_results)
        )

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        return self._fit_speaker_hmm(background_model, enrollment).parameters

    def _fit_speaker_hmm(self, background_model: Arrays, enrollment: EnrollmentFeatures) -> EmResult:
        clips = enrollment.get_utterances(include_augmented=self.degraded)
        frames = np.concatenate(clips)
        if self.topology == "ergodic":
            chain = make_ergodic_chain(self.n_states)
            states, _ = quantize_frames(frames, train_lbg_codebook(frames[:: 1 + len(frames) // 500], self.n_states))
            lengths = [len(part) for clip in clips for part in np.array_split(clip, -(-len(clip) // _SEGMENT_FRAMES))]
        else:
            chain = make_left_to_right_chain(self.n_states)
            lengths = [len(clip) for clip in clips]
            states = np.concatenate([np.arange(length) * self.n_states // length for length in lengths])
        initial_parameters, emitter = self.initialize_emissions(background_model, frames, states)
        return train_baum_welch(emitter, lengths, chain | initial_parameters, self.max_steps)

    @override
    def build_scorer(self, model: Model) -> Scorer:
        blocks = [
            (block, self.build_log_emitter(model.background_model, block))
            for block in combine_in_blocks(stack_arrays, model.speakers, _STATES_PER_BLOCK // self.n_states)
        ]

        def compute_log_likelihoods(log_emissions: Floats, chain: Arrays) -> Floats:
            if self.scoring == "forward":
                return compute_forward_log_likelihood(log_emissions, chain)
            return decode_viterbi(log_emissions, chain)[0]

        return lambda frames: (
            np.concatenate([compute_log_likelihoods(emit(frames), block) for block, emit in blocks]) / len(frames)
        )
