"""For the processes that tests start. Most of their time goes to imports, and a third of that to collecting garbage."""

import gc

gc.set_threshold(100_000, 50, 100)
