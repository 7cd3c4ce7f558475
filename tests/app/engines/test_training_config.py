import pytest

from earmark.engines.training_config import build_training_config
from earmark.schemas.groups import GroupSettings


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"engine": "builtin"}, {"builtin", "advqsi:mfcc"}),
        ({"engine": "builtin", "classifiers": ["vq"]}, {"builtin"}),
        ({"engine": "builtin", "mode": "passphrase"}, {"builtin", "passphrase:mfcc"}),
        ({"classifiers": ["builtin", "advqsi"]}, {"neural"}),
        ({"engine": "vq", "classifiers": ["advqsi"]}, {"vq:mfcc"}),
    ],
)
def test_advqsi_is_fused_only_with_text_independent_builtin_engine(settings, expected):
    config = build_training_config(GroupSettings(**settings), {"builtin": "1", "neural": "2"})
    assert config.get_fusion_weights(config.methods).keys() == expected
