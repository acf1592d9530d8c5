import numpy as np
import pytest
from sklearn import metrics as peer

from linreg import metrics

PEERS = {
    metrics.mse: peer.mean_squared_error,
    metrics.rmse: peer.root_mean_squared_error,
    metrics.mae: peer.mean_absolute_error,
    metrics.r2: peer.r2_score,
}


@pytest.mark.parametrize("metric", PEERS)
def test_metrics_match_scikit_learn(backend, metric):
    rng = np.random.default_rng(0)
    truth, predicted, weights = rng.random((20, 2)), rng.random((20, 2)), np.arange(20) % 3
    for w in (None, weights):
        held = [None if a is None else backend.to_device(a) for a in (truth, predicted, w)]
        found = float(metric(*held[:2], sample_weight=held[2]))
        assert found == pytest.approx(PEERS[metric](truth, predicted, sample_weight=w), rel=1e-12)


def test_integers_do_not_wrap_and_a_column_does_not_broadcast():
    assert metrics.mse(np.uint8([0]), np.uint8([20])) == 400
    assert metrics.mse([1, 2, 3], [[1], [2], [3]]) == 0
    with pytest.raises(ValueError, match="same rows"):
        metrics.mse([1, 2, 3], [1, 2])


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_extreme_units(unit):
    truth, predicted = np.array([1.0, 2, 3]) * unit, np.array([1.0, 2, 4]) * unit
    assert metrics.r2(truth, predicted) == pytest.approx(0.5)
    assert metrics.rmse(truth, predicted) / unit == pytest.approx(3**-0.5)


def test_constant_targets_and_missing_values():
    assert metrics.r2([0.1] * 7, [0.1] * 7) == 1
    assert metrics.r2([0.1] * 7, [0.2] * 7) == 0
    assert np.isnan(metrics.r2([1, 1], [1, np.nan]))
    assert metrics.mae([1, np.nan], [2, 0], sample_weight=[3, 0]) == 1
