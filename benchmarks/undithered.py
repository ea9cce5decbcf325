"""The FSDP2 trainer with its master weights left on the checkpoint's values, for `precision.py` to compare with."""

from unittest import mock

from pitstop.trainers.fsdp.adapter import Fsdp


class Undithered(Fsdp):
    module = "benchmarks.undithered"


if __name__ == "__main__":
    from pitstop.trainers import worker
    from pitstop.trainers.fsdp import learner

    with mock.patch.object(learner, "dither"):
        worker.main(learner.FsdpLearner)
