import signal
from contextlib import suppress

from pitstop.controller.signals import StopSignals
from pitstop.errors import TerminatedError


def test_runs_that_share_a_process_all_get_a_signal_and_may_end_in_any_order():
    before = signal.getsignal(signal.SIGTERM)
    runs = [StopSignals(print).__enter__() for _ in range(3)]
    runs[0].__exit__(None, None, None)
    assert signal.getsignal(signal.SIGTERM) != before
    signal.raise_signal(signal.SIGTERM)
    for run in runs[1:]:
        with suppress(TerminatedError):
            run.__exit__(None, None, None)
    assert [run.received for run in runs] == [None, signal.SIGTERM, signal.SIGTERM]
    assert signal.getsignal(signal.SIGTERM) == before
