"""Failed verifications for tests and benchmarks: real voices, split by speaker into two halves, and stored rows."""

import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import insert, select

from earmark.audio.decode import decode_audio
from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.fraud import RetainedVoiceprint
from earmark.db.tables.speakers import Speaker
from earmark.fraud.linking import link_due_voiceprints
from earmark.fraud.voiceprints import encrypt_voiceprint
from earmark.groups.service import lock_or_create_group
from earmark.state.app_state import AppState
from earmark_core.arrays import Floats
from earmark_core.features.utterance import Utterance
from tests.harness.corpus import IMPOSTOR_LABEL, SHARED_DIRECTORY

SPEECH_DIRECTORY = SHARED_DIRECTORY / "speech"
EXCERPT_SECONDS = (3, 4, 7)
N_WORD_SPEAKERS = 466


@dataclass(frozen=True)
class CallSource:
    path: Path
    subset: str
    voice: str
    is_excerpt: bool = False  # the call is the start of the file

    @property
    def is_fitting_voice(self) -> bool:
        return zlib.crc32(self.voice.encode()) % 2 == 0

    def load_utterance(self) -> Utterance:
        waveform = decode_audio(self.path.read_bytes())
        if self.is_excerpt:
            seconds = EXCERPT_SECONDS[zlib.crc32(self.path.name.encode()) // 2 % len(EXCERPT_SECONDS)]
            waveform = replace(waveform, samples=waveform.samples[: seconds * waveform.rate_hz])
        return waveform.get_utterance()


def iter_call_sources() -> Iterator[CallSource]:
    for subset in ("bank/enrol", "bank/other-day", "calls/landline", "calls/mobile"):
        for path in sorted((SPEECH_DIRECTORY / subset).glob("*/*")):
            voice = path.name.partition("-")[0] if path.parent.name == IMPOSTOR_LABEL else path.parent.name
            yield CallSource(path, subset, voice)
    for subset in ("background", "background-words"):
        for path in sorted((SPEECH_DIRECTORY / subset).iterdir())[:N_WORD_SPEAKERS]:
            yield CallSource(path, subset, path.stem, is_excerpt=True)


def store_failed_calls(
    state: AppState, group_name: str, network: str, calls: Iterable[tuple[str, Floats, float]], **values: Any
) -> list[Id]:
    """Store (claimed speaker, voiceprint, speech seconds) tuples as the pipeline does, and return the rows' IDs.

    The group and the speakers, which have no recordings, are created as needed. `values` overrides column values.
    """
    now = get_utc_now()
    rows: list[dict[str, Any]] = []
    with state.database.write() as session:
        group = lock_or_create_group(session, group_name)
        group.settings = group.settings | {"failed_call_days": group.settings["failed_call_days"] or 30}
        speaker_ids = dict(session.execute(select(Speaker.name, Speaker.id).filter_by(group_id=group.id)).all())
        for name, voiceprint, seconds in calls:
            if name not in speaker_ids:
                speaker_ids[name] = uuid.uuid4()
                session.add(Speaker(id=speaker_ids[name], group_id=group.id, name=name, revision=0))
                group.n_speakers += 1
            row: dict[str, Any] = {
                "id": uuid.uuid4(),
                "group_id": group.id,
                "speaker_id": speaker_ids[name],
                "source": "call",
            }
            row |= {"network": network, "speech_seconds": seconds, "search_due_at": now}
            row |= {"expires_at": now + timedelta(days=30)}
            rows.append(row | {"embedding": encrypt_voiceprint(state.cipher, voiceprint, group.id)} | values)
        session.flush()
        session.execute(insert(RetainedVoiceprint), rows)
    return [row["id"] for row in rows]


def link_all_voiceprints(state: AppState) -> None:
    while link_due_voiceprints(state):
        pass
