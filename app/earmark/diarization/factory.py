"""Construction of a diarizer with the settings of its network."""

from earmark.engines.builtin import BuiltinEmbedder
from earmark_core.diarization.blockwise import BlockwiseDiarizer
from earmark_core.features.utterance import FeatureExtractor

# The built-in network's embeddings depend more on the phrase, so one speaker's turns are further apart.
BUILTIN_DISTANCE_FACTOR = 1.35


def create_diarizer(
    extractor: FeatureExtractor, min_speakers: int = 1, max_speakers: int | None = None
) -> BlockwiseDiarizer:
    distance_factor = BUILTIN_DISTANCE_FACTOR if isinstance(extractor, BuiltinEmbedder) else 1.0
    return BlockwiseDiarizer(extractor, min_speakers, max_speakers, distance_factor=distance_factor)
