"""The impostor scores of each kind of network, for searches among voiceprints. docs/cases.md has the method."""

from earmark_core.decision.linking import LinkModel

LINK_MODELS = {
    "neural": LinkModel(
        mean=0.54, std=0.17, duration_gain=0.45, duplicate_cosine=0.72, prior_voices=10, min_similar_voices=10
    ),
    "builtin": LinkModel(
        mean=0.53, std=0.21, duration_gain=0.45, duplicate_cosine=0.72, prior_voices=10, min_similar_voices=10
    ),
}
