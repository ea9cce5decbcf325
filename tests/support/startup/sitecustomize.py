"""Runs first in every Python that a test starts. Most of their time would go to imports: see tests/support/warm.py."""

import gc
import os

gc.set_threshold(100_000, 50, 100)  # a third of an import's time goes to collecting garbage

if os.environ.get("PITSTOP_TEST_WARM"):
    import stand_in

    stand_in.hand_over()
