"""The classifier interface and its data types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.parameters import Parameters

# Maps a probe of shape (n_frames, n_features) to scores of shape (n_speakers,). Higher is more similar.
type Scorer = Callable[[Frames], Floats]


@dataclass(frozen=True)
class EnrollmentFeatures:
    """One speaker's enrollment features.

    Parameters
    ----------
    clips : sequence of ndarray of shape (n_frames, n_features)
        Each is a few seconds of text-independent speech, or one repetition of a passphrase. The minimum is one clip of
        20 frames.
    augmentations : sequence of sequence of ndarray of shape (n_frames, n_features)
        `augmentations[i]` holds zero or more copies of `clips[i]` passed through simulated channels.
    """

    clips: Sequence[Frames]
    augmentations: Sequence[Sequence[Frames]]

    @property
    def augmented_clips(self) -> list[Frames]:
        """All augmented clips as a flat list, in clip order."""
        return [augmented_clip for augmented_clips in self.augmentations for augmented_clip in augmented_clips]

    def get_utterances(self, *, include_augmented: bool = False) -> list[Frames]:
        """Return the clips as a list.

        Parameters
        ----------
        include_augmented : bool, default=False
            Whether to append the augmented clips.

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
        """
        return [*self.clips, *(self.augmented_clips if include_augmented else [])]

    def concatenate_frames(self, *, include_augmented: bool = False) -> Frames:
        """Concatenate the clips along the time axis.

        Parameters
        ----------
        include_augmented : bool, default=False
            Whether to append the augmented clips.

        Returns
        -------
        ndarray of shape (n_total_frames, n_features)
        """
        return np.concatenate(self.get_utterances(include_augmented=include_augmented))

    def exclude_clips(self, clip_indices: Container[int | None]) -> EnrollmentFeatures:
        """Return a copy without some clips and their augmentations.

        Parameters
        ----------
        clip_indices : container of int or None
            Indices of the clips to exclude. None matches no clip.

        Returns
        -------
        EnrollmentFeatures
        """
        kept_indices = [index for index in range(len(self.clips)) if index not in clip_indices]
        return EnrollmentFeatures(
            [self.clips[index] for index in kept_indices], [self.augmentations[index] for index in kept_indices]
        )


@dataclass(frozen=True)
class Model:
    """A fitted classifier's arrays.

    Parameters
    ----------
    background_model : dict of str to ndarray
        Arrays that all speakers share.
    speakers : sequence of dict of str to ndarray
        One speaker model per speaker. Erasing a speaker deletes their entry.
    report : mapping, optional
        JSON-serializable training curves and stop reasons.
    """

    background_model: Arrays
    speakers: Sequence[Arrays]
    report: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Classifier(Parameters, ABC):
    """A classification method and its hyperparameters, whose defaults are the best known configuration.

    Each hyperparameter is a dataclass field that declares its default, bounds and user-facing description.

    Attributes
    ----------
    features : mapping
        Front-end parameters that suit this method, where they differ from the front end's defaults.
    paper : mapping
        Hyperparameters that reproduce the published method, with the front end's under "features".
    max_speakers : int or None
        Group size limit of a method that trains all speakers jointly. If None, `fit_speaker` is implemented.
    needs_passphrase : bool
        Whether the method is text-dependent.
    """

    features: ClassVar[Mapping[str, Any]] = {}
    paper: ClassVar[Mapping[str, Any]] = {}
    max_speakers: ClassVar[int | None] = None
    needs_passphrase: ClassVar[bool] = False

    @abstractmethod
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        """Train the background model and every speaker model.

        Parameters
        ----------
        enrollments : sequence of EnrollmentFeatures
            One entry per speaker; at least two.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        Model
            Speaker models are in the order of `enrollments`.
        """

    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        """Train one additional speaker model, at a cost independent of the group size.

        Parameters
        ----------
        background_model : dict of str to ndarray
            `Model.background_model` of a fitted model.
        enrollment : EnrollmentFeatures
            The speaker's features.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        dict of str to ndarray
            The speaker model.
        """
        raise NotImplementedError

    @abstractmethod
    def build_scorer(self, model: Model) -> Scorer:
        """Build a thread-safe scoring function.

        Parameters
        ----------
        model : Model
            `model.speakers` may be any non-empty subset of the speaker models, in any order.

        Returns
        -------
        Scorer
            Maps a (n_frames, n_features) probe to (n_speakers,) finite scores, averaged over its frames.
        """
