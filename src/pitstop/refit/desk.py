"""What a publisher rank answers to receivers, followers and the controller."""

from collections.abc import Collection

from pitstop.refit import wire
from pitstop.refit.errors import RefitError
from pitstop.refit.shelf import Shelf
from pitstop.refit.switchboard import Switchboard
from pitstop.refit.tracker import Tracker
from pitstop.refit.wire import Channel


class Desk:
    def __init__(self, offer: wire.Offer, shelf: Shelf, spare: Collection[str]) -> None:
        self._offer, self._shelf = offer, shelf
        self._switchboard, self._tracker = Switchboard(spare), Tracker()

    def answer(self, channel: Channel, request: wire.Message) -> wire.Message | None:
        match request:
            case wire.Describe():
                return self._offer
            case wire.Subscribe(parts):
                self._shelf.subscribe(channel, parts)
            case wire.Lease():
                grant = self._shelf.lease(channel, request)
                self._tracker.forget(channel)  # it is about to overwrite what it has
                return grant
            case wire.Renew(seconds):
                self._shelf.renew(channel, seconds)
            case wire.Diff():
                return self._shelf.diff(channel, request)
            case wire.Route():
                return self._tracker.route(channel, request)
            case wire.Copied(as_base):
                self._shelf.copied(channel, as_base)
            case wire.Fill():
                return self._shelf.fill(channel, request)
            case wire.Ask(handle, payload):
                self._shelf.region(channel, handle).answer(payload, channel.session)
            case wire.Vacate():
                self._shelf.vacate(channel)
                return None
            case wire.Release():
                self._shelf.release(channel)
                return None
            case wire.Follow():
                self._switchboard.join(request, channel)
                return None
            case wire.OrderReplica():
                return self._switchboard.relay(request)
            case _:
                raise RefitError(f"{type(request).__name__} is not a request")
        return wire.Done()

    def forget(self, channel: Channel) -> None:
        self._shelf.forget(channel)
        self._tracker.forget(channel)

    def close(self) -> None:
        self._shelf.close()
        self._switchboard.close()
