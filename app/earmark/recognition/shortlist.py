"""Two-stage search in a large group: the embedding network selects the speaker models to read from the database."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import override

import numpy as np

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.base.metrics import time_stage
from earmark.recognition.gallery import Gallery, replace_speaker_models
from earmark.state.app_state import AppState
from earmark.training.deferred_models import fit_deferred_models, stop_deferring_models
from earmark.training.publishing import read_speaker_models
from earmark_core.arrays import Arrays
from earmark_core.decision.calibration import Calibration
from earmark_core.decision.recognizer import RecognitionResult, Recognizer
from earmark_core.decision.score_normalization import COHORT_SIZE
from earmark_core.decision.subsystems import Subsystem
from earmark_core.features.utterance import Utterance

SHORTLIST_SIZE = 30


@dataclass(frozen=True, eq=False)
class SpeakerModelStore:
    """Loads speaker models of one version on demand, and caches those of the normalization cohort."""

    state: AppState
    version_id: Id
    sampled_speaker_ids: Sequence[Id]
    gallery: Gallery  # holds the embedding subsystem only
    subsystems: Mapping[str, Subsystem]  # all subsystems, without speaker models
    _cohort_models: dict[str, list[Arrays]] = field(default_factory=dict)

    @cached_property
    def cohort_indices(self) -> list[int]:
        """Gallery indices of the normalization cohort, which fills the first columns of every shortlist."""
        gallery = self.gallery
        sampled_indices = [
            gallery.speaker_indices[gallery.speakers[speaker_id]]
            for speaker_id in self.sampled_speaker_ids
            if speaker_id in gallery.speakers
        ]
        return list(dict.fromkeys([*sampled_indices, *range(min(COHORT_SIZE, len(gallery.ids)))]))[:COHORT_SIZE]

    def select_shortlist(self, utterance: Utterance, claimed_index: int | None) -> list[int]:
        """Return gallery indices: the cohort, then the claimed speaker or the network's top `SHORTLIST_SIZE`."""
        if claimed_index is not None:
            return list(dict.fromkeys([*self.cohort_indices, claimed_index]))
        (embedding_subsystem,) = self.gallery.subsystems.values()
        scores = embedding_subsystem.score_all_speakers(utterance)[len(embedding_subsystem.pseudo_impostors) :]
        top_indices = np.argpartition(-scores, min(SHORTLIST_SIZE, len(scores) - 1))[:SHORTLIST_SIZE]
        return list(dict.fromkeys([*self.cohort_indices, *top_indices.tolist()]))

    def load_subsystem(self, subsystem_name: str, shortlist: Sequence[int]) -> Subsystem:
        """Return the subsystem with the speaker models of `shortlist`, which must begin with the cohort."""
        if resident_subsystem := self.gallery.subsystems.get(subsystem_name):
            speaker_models = [resident_subsystem.model.speakers[speaker_index] for speaker_index in shortlist]
            return replace_speaker_models(resident_subsystem, speaker_models)
        if subsystem_name not in self._cohort_models:
            self._cohort_models[subsystem_name] = self._read_speaker_models(subsystem_name, self.cohort_indices)
        candidate_models = self._read_speaker_models(subsystem_name, shortlist[len(self.cohort_indices) :])
        speaker_models = [*self._cohort_models[subsystem_name], *candidate_models]
        return replace_speaker_models(self.subsystems[subsystem_name], speaker_models)

    def _read_speaker_models(self, subsystem_name: str, speaker_indices: Sequence[int]) -> list[Arrays]:
        ids = [self.gallery.ids[speaker_index] for speaker_index in speaker_indices]
        with time_stage("shortlist"), self.state.database.read() as session:
            speaker_models = read_speaker_models(self.state, session, self.version_id, ids, [subsystem_name])
        missing_ids = set(ids) - speaker_models.keys()
        # The models of a speaker who was just erased are missing too, which must not start a refit of the group.
        if missing_ids and (fitted_models := fit_deferred_models(self.state, self.version_id, missing_ids)):
            stop_deferring_models(self.state, self.version_id)
            speaker_models |= fitted_models
        if len(speaker_models) < len(ids):
            raise ApiError(ErrorCode.MODELS_CHANGED, "The group's models changed during this call. Send it again.")
        return [speaker_models[speaker_id][subsystem_name] for speaker_id in ids]


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoStageRecognizer(Recognizer):
    """Delegates each interim test to a recognizer on a shortlist. Its own subsystems serve only for calibration."""

    model_store: SpeakerModelStore
    # Builds the equivalent recognizer for the given gallery indices, with the given calibration.
    shortlist_recognizer_factory: Callable[[Sequence[int], Calibration], Recognizer]

    @override
    def run_interim_test(
        self, utterance: Utterance, false_match_rate: float, claimed_index: int | None = None
    ) -> RecognitionResult:
        shortlist = self.model_store.select_shortlist(utterance, claimed_index)
        recognizer = self.shortlist_recognizer_factory(shortlist, self.calibration)
        shortlist_index = None if claimed_index is None else shortlist.index(claimed_index)
        result = recognizer.run_interim_test(utterance, false_match_rate, shortlist_index)
        return replace(result, candidates=np.array(shortlist)[result.candidates])
