import pytest

from pitstop.algorithms.objective import lr_factor


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_the_learning_rate_warms_up_and_then_follows_its_schedule(schedule, after_warmup):
    assert [lr_factor(step, 6, 2, schedule) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup], abs=1e-4)
