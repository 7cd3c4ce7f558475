"""A group's speakers and their models in memory. An update returns a new gallery that shares the unchanged parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, override

import numpy as np

from earmark.base.ids import Id
from earmark.base.metrics import time_stage
from earmark_core.arrays import Arrays, Floats
from earmark_core.classifiers.base import Model, Scorer
from earmark_core.decision.subsystems import Subsystem
from earmark_core.features.utterance import Utterance

SPEAKERS_PER_CHUNK = 8192  # a change to one speaker rebuilds only that chunk's scorer


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkedSubsystem(Subsystem):
    """A subsystem with one scorer for each `SPEAKERS_PER_CHUNK` speakers."""

    scorer_factories: Sequence[Callable[[], Scorer]]  # each builds its scorer on first use and caches it

    @override
    def score_all_speakers(self, utterance: Utterance) -> Floats:
        with time_stage("features"):
            frames = utterance.get_features(self.config.extractor)
        with time_stage("search"):
            return np.concatenate([get_scorer()(frames) for get_scorer in self.scorer_factories])


def replace_speaker_models(
    subsystem: Subsystem, speaker_models: Sequence[Arrays], changed_indices: Iterable[int] | None = None
) -> ChunkedSubsystem:
    """Return `subsystem` with other enrolled speakers, sharing its trials and score normalizer.

    If `changed_indices` lists every index whose model differs, the scorers of the other chunks are reused.
    """
    reusable_factories = {}
    if isinstance(subsystem, ChunkedSubsystem) and changed_indices is not None:
        reusable_factories = dict(enumerate(subsystem.scorer_factories))
        for speaker_index in changed_indices:
            reusable_factories.pop(speaker_index // SPEAKERS_PER_CHUNK, None)
    background_model = subsystem.model.background_model

    def make_scorer_factory(start: int) -> Callable[[], Scorer]:
        pseudo_impostors = subsystem.pseudo_impostors if start == 0 else ()
        chunk_models = [*pseudo_impostors, *speaker_models[start : start + SPEAKERS_PER_CHUNK]]
        return cache(partial(subsystem.config.classifier.build_scorer, Model(background_model, chunk_models)))

    scorer_factories = [
        reusable_factories.get(start // SPEAKERS_PER_CHUNK) or make_scorer_factory(start)
        for start in range(0, len(speaker_models), SPEAKERS_PER_CHUNK)
    ]
    return ChunkedSubsystem(
        config=subsystem.config,
        model=Model(background_model, speaker_models),
        pseudo_impostors=subsystem.pseudo_impostors,
        trials=subsystem.trials,
        score_normalizer=subsystem.score_normalizer,
        scorer_factories=scorer_factories,
    )


@dataclass(frozen=True, eq=False)
class Gallery:
    """The enrolled speakers. `speakers` maps an id to a name, and `speaker_indices` maps a name to an index."""

    subsystems: Mapping[str, Subsystem]  # their speaker models are in the order of `ids` and `names`
    ids: list[Id] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    speakers: dict[Id, str] = field(default_factory=dict)
    speaker_indices: dict[str, int] = field(default_factory=dict)

    def apply_changes(self, erased_ids: Iterable[Id], updated_models: Iterable[tuple[Id, str, str, Arrays]]) -> Gallery:
        """Return a gallery without `erased_ids` and with `updated_models`: (id, name, subsystem name, model) tuples.

        Python-level loops run over the changes only, not over all speakers.
        """
        ids = self.ids.copy()
        names = self.names.copy()
        speakers = self.speakers.copy()
        speaker_indices = self.speaker_indices.copy()
        speaker_models = {
            subsystem_name: list(subsystem.model.speakers) for subsystem_name, subsystem in self.subsystems.items()
        }
        columns: list[list[Any]] = [ids, names, *speaker_models.values()]
        changed_indices = set()
        for speaker_id in erased_ids:
            if speaker_id in speakers:
                removed_index = speaker_indices[speakers[speaker_id]]
                speaker_indices[names[-1]] = removed_index  # the last speaker moves to the vacated index
                del speaker_indices[speakers.pop(speaker_id)]
                changed_indices |= {removed_index, len(ids) - 1}
                for column in columns:
                    _swap_remove(column, removed_index)
        for speaker_id, name, subsystem_name, speaker_model in updated_models:
            if speaker_id not in speakers:
                speakers[speaker_id], speaker_indices[name] = name, len(ids)
                ids.append(speaker_id)
                names.append(name)
                for subsystem_models in speaker_models.values():
                    subsystem_models.append({})
            speaker_models[subsystem_name][speaker_indices[name]] = speaker_model
            changed_indices.add(speaker_indices[name])
        subsystems = {
            subsystem_name: replace_speaker_models(subsystem, speaker_models[subsystem_name], changed_indices)
            for subsystem_name, subsystem in self.subsystems.items()
        }
        return Gallery(subsystems, ids, names, speakers, speaker_indices)


def _swap_remove(column: list[Any], index: int) -> None:
    column[index] = column[-1]
    column.pop()
