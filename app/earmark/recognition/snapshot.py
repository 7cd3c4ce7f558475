"""An immutable view of one group's published models, and the recognizers built on it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from cachetools import LRUCache

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.tables.training import ModelVersion
from earmark.engines.methods import PHRASE, canonicalize_method_name
from earmark.engines.training_config import TrainingConfig
from earmark.recognition.gallery import Gallery
from earmark.recognition.shortlist import SpeakerModelStore, TwoStageRecognizer
from earmark.state.app_state import AppState
from earmark_core.arrays import Floats
from earmark_core.decision.calibration import Calibration
from earmark_core.decision.recognizer import RankingFunction, Recognizer
from earmark_core.decision.subsystems import Subsystem
from earmark_core.fusion.fusion import Fuser, Fusion

type RankingFactory = Callable[[Sequence[Id]], RankingFunction]  # takes the ids of the scored speakers, in order


@dataclass(frozen=True, eq=False)
class ModelSnapshot:
    state: AppState
    trained_revision: int
    erased_revision: int
    version: ModelVersion
    training_config: TrainingConfig
    shared_subsystems: Mapping[str, Subsystem]  # all subsystems, without speaker models
    gallery: Gallery  # in a large group, holds the embedding subsystem only
    _fused_recognizers: LRUCache[tuple[tuple[str, ...], Fusion], tuple[Recognizer, Fuser]] = field(
        default_factory=lambda: LRUCache(32)
    )
    _single_recognizers: dict[str, Recognizer] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def sampled_speaker_ids(self) -> list[Id]:
        """The speakers in the held-out trials, in column order."""
        return [Id(hex_id) for hex_id in self.version.sample]

    @cached_property
    def subsystems(self) -> Mapping[str, Subsystem]:
        return {**self.shared_subsystems, **self.gallery.subsystems}

    @property
    def speakers(self) -> Mapping[Id, str]:
        return self.gallery.speakers

    @property
    def names(self) -> list[str]:
        return self.gallery.names

    @property
    def ids(self) -> list[Id]:
        return self.gallery.ids

    @property
    def speaker_indices(self) -> dict[str, int]:
        return self.gallery.speaker_indices

    @cached_property
    def default_recognizer(self) -> Recognizer:
        """The group's engine. With pseudo-impostors, which calibrate only a network, nothing is fused with it."""
        has_pseudo_impostors = bool(self.subsystems[self.training_config.network].pseudo_impostors)
        weights = self.training_config.get_fusion_weights(() if has_pseudo_impostors else self.gallery.subsystems)
        return self._build_recognizer(list(weights), np.array([*weights.values()]))

    @cached_property
    def embedding_recognizer(self) -> Recognizer:
        """The group's embedding network alone, without a passphrase check."""
        return Recognizer([self.subsystems[self.training_config.network]], np.ones(1))

    def get_recognizer(self, name: str | None) -> tuple[str, Recognizer]:
        """Return the engine name to report and the recognizer for a requested engine `name`."""
        if name in (None, "auto", self.training_config.engine):
            return self.training_config.engine, self.default_recognizer
        assert name
        if (subsystem_name := self._resolve_subsystem_name(name)) not in self._single_recognizers:
            self._single_recognizers[subsystem_name] = self._build_recognizer([subsystem_name], np.ones(1))
        return name, self._single_recognizers[subsystem_name]

    def get_fused_recognizer(self, names: Sequence[str], fusion: Fusion) -> tuple[Recognizer, Fuser]:
        """Return the fusion of the engines in `names`. Its weights are fitted on the held-out trials on first use."""
        with self._lock:
            if (key := (tuple(names), fusion)) not in self._fused_recognizers:
                subsystem_names = [self._resolve_subsystem_name(name) for name in names]
                subsystems = [self.subsystems[subsystem_name] for subsystem_name in subsystem_names]
                trial_scores = np.array([subsystem.trials.scores for subsystem in subsystems])
                fuser = fusion.fit(trial_scores, subsystems[0].trials.truth)
                trial_columns = {
                    speaker_id: len(subsystems[0].pseudo_impostors) + speaker_index
                    for speaker_index, speaker_id in enumerate(self.sampled_speaker_ids)
                }

                def build_ranking(ids: Sequence[Id]) -> RankingFunction:
                    columns = np.array([trial_columns.get(speaker_id, -1) for speaker_id in ids])
                    return lambda raw_scores: (fuser(raw_scores, columns), fuser.should_abstain(raw_scores))

                recognizer = self._build_recognizer(subsystem_names, fuser.weights, build_ranking)
                self._fused_recognizers[key] = recognizer, fuser
            return self._fused_recognizers[key]

    @cached_property
    def _model_store(self) -> SpeakerModelStore:
        return SpeakerModelStore(
            self.state, self.version.id, self.sampled_speaker_ids, self.gallery, self.shared_subsystems
        )

    def _build_recognizer(
        self, subsystem_names: Sequence[str], weights: Floats, ranking_factory: RankingFactory | None = None
    ) -> Recognizer:
        subsystems = [self.subsystems[name] for name in subsystem_names]
        phrase_verifier = self.subsystems.get(PHRASE)
        embedding_recognizer = self.embedding_recognizer
        required_names = {*subsystem_names, PHRASE} if phrase_verifier else set(subsystem_names)
        if required_names <= self.gallery.subsystems.keys():
            ranking = ranking_factory(self.ids) if ranking_factory else None
            return Recognizer(subsystems, weights, phrase_verifier, ranking, secondary_verifier=embedding_recognizer)

        # The closure must not capture `self`: a reference cycle would delay freeing a replaced snapshot.
        model_store = self._model_store
        network_name = self.training_config.network

        def build_shortlist_recognizer(shortlist: Sequence[int], calibration: Calibration) -> Recognizer:
            shortlist_ids = [model_store.gallery.ids[speaker_index] for speaker_index in shortlist]
            secondary_verifier = Recognizer(
                [model_store.load_subsystem(network_name, shortlist)],
                embedding_recognizer.weights,
                shared_calibration=embedding_recognizer.calibration,
            )
            return Recognizer(
                [model_store.load_subsystem(name, shortlist) for name in subsystem_names],
                weights,
                phrase_verifier=model_store.load_subsystem(PHRASE, shortlist) if phrase_verifier else None,
                ranking=ranking_factory(shortlist_ids) if ranking_factory else None,
                secondary_verifier=secondary_verifier,
                gallery_size=len(model_store.gallery.ids),
                shared_calibration=calibration,
            )

        return TwoStageRecognizer(
            subsystems,
            weights,
            phrase_verifier,
            gallery_size=len(model_store.gallery.ids),
            model_store=model_store,
            shortlist_recognizer_factory=build_shortlist_recognizer,
        )

    def _resolve_subsystem_name(self, name: str) -> str:
        if (subsystem_name := canonicalize_method_name(name)) in self.subsystems:
            return subsystem_name
        detail = f"{name} is not trained in this group. Add it to the group's `classifiers` and wait for training."
        raise ApiError(ErrorCode.ENGINE_NOT_TRAINED, detail)
