import numpy as np
import pytest
from scipy import signal

from earmark_core.network.layers import CONVOLUTIONS


@pytest.mark.parametrize("layer", CONVOLUTIONS)
@pytest.mark.parametrize("n_frames", [1, 6, 7])
def test_convolution_matches_scipy_correlate(layer, n_frames, rng):
    frames = rng.standard_normal((n_frames, layer.n_inputs), dtype=np.float32)
    weight = rng.standard_normal((layer.n_outputs, layer.fan_in), dtype=np.float32)
    bias = rng.standard_normal(layer.n_outputs, dtype=np.float32)
    padded = np.pad(frames, [(layer.width // 2,) * 2, (0, 0)])
    output = layer(frames, weight, bias)
    for channel in (0, 5, layer.n_outputs - 1):
        full = signal.correlate(padded, weight[channel].reshape(layer.width, -1), "valid")[..., 0]
        expected = full[:: layer.stride] + bias[channel]
        if layer.is_residual:
            expected += frames[..., channel]
        np.testing.assert_allclose(output[..., channel], np.maximum(expected, 0), atol=1e-3)
