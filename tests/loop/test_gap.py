import pytest

from pitstop.errors import LogprobGapError
from pitstop.loop.gap import Gap, check_gap, gap_tolerance
from tests.support.cluster import config_for


def test_the_tolerance_is_that_of_the_coarsest_dtype_and_grows_as_temperature_sharpens():
    assert gap_tolerance(config_for("m"), ["float32"]) == 1e-3
    assert gap_tolerance(config_for("m", rollout={"temperature": 0.5}), ["float32", "bfloat16"]) == 0.2


def test_one_outlier_passes_and_a_gap_across_the_batch_does_not():
    check_gap(Gap(tokens=1000, total=0.6, max=0.5), 1e-3, 3, "engine-0")
    with pytest.raises(LogprobGapError, match=r"(?s)step 3.* by 0.002 on average.*older weights"):
        check_gap(Gap(tokens=1000, total=2.0, max=0.01), 1e-3, 3, "engine-0")
