"""Carries calls both ways between a process and a fork of it.

Messages are pickled, because a task's columns may hold any value and must arrive unchanged. The socket is one of a
pair, which has no address, so only those two processes can write to it.
"""

import asyncio
import functools
import inspect
import itertools
import pickle
import socket
import struct
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from pitstop.errors import PitstopError

Method = str | Callable[..., Any]  # the name of a method of the other side's `served`, or a module's function
BEAT_S = 0.1
_Kind = Literal["call", "cancel", "result", "error", "beat", "end"]
_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 18


class Died(Exception):
    """The process at the other end has ended. The text says how, such as "exited with code 3"."""


class Link:
    """Is one end of a socket. It calls the other end, and answers calls to the methods of `served`.

    It moves to whichever event loop makes a call, so it may outlive the loop on which it was made.
    """

    def __init__(self, end: socket.socket, served: object = None) -> None:
        end.setblocking(False)
        self.served = served
        self.ended: Exception | None = None
        self.reads = 0  # rises whenever the other end says anything
        self.answering: dict[int, asyncio.Task[None]] = {}
        # Calls to plain functions, which must run outside the event loop. None comes when the link has ended.
        self.plain_calls: asyncio.Queue[tuple[int, Callable[[], Any]] | None] = asyncio.Queue()
        self._socket = end
        self._loop: asyncio.AbstractEventLoop | None = None
        self._received, self._unsent, self._sent_at = bytearray(), bytearray(), 0.0
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}

    def listen(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self._loop and not self.ended:
            self._unlisten()
            self._loop = loop
            loop.add_reader(self._socket, self._read)

    def request(self, method: Method, *arguments: Any) -> asyncio.Future[Any]:
        """Starts a call, and returns its answer. Cancelling that cancels the call, if it is to an async method."""
        loop, number = asyncio.get_running_loop(), next(self._numbers)
        self.listen(loop)
        if self.ended:
            raise type(self.ended)(*self.ended.args)
        message = framed("call", number, (method, arguments))
        answer = self._calls[number] = loop.create_future()
        answer.add_done_callback(functools.partial(self._forget, number))
        self._send(message)
        return answer

    def answer(self, number: int, result: Any = None, error: Exception | None = None) -> None:
        """Sends the outcome of a call. An unexpected error goes as its traceback, since it may not pickle."""
        if error and not isinstance(error, PitstopError | Died):
            error = RuntimeError("".join(traceback.format_exception(error)))
        self._send(framed("error", number, error) if error else framed("result", number, result))

    def beat(self) -> None:
        """Shows that this process is at work on a call, unless it has just said something."""
        if self._unsent and not self.ended:  # the event loop, which would send more, may not have a turn for long
            self._write()
        elif self.answering and time.monotonic() - self._sent_at > BEAT_S / 2:
            self._send(framed("beat", 0, None))

    def end(self, error: Exception) -> None:
        """Hangs up. Calls that wait for an answer raise `error`, and those being answered are cancelled."""
        if self.ended:
            return
        self.ended = error
        self._unlisten()
        hang_up(self._socket)
        if self._loop and not self._loop.is_closed():
            for answer in self._calls.values():
                if not answer.done():
                    answer.set_exception(type(error)(*error.args))
            for task in self.answering.values():
                if not task.cancelling():  # a second time would cut its cleaning up short
                    task.cancel()
            self.plain_calls.put_nowait(None)

    def _unlisten(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)

    def _forget(self, number: int, answer: asyncio.Future[Any]) -> None:
        del self._calls[number]
        if answer.cancelled():
            self._send(framed("cancel", number, None))
        else:
            answer.exception()  # marks it as seen, for a caller that has left

    def _send(self, message: bytes) -> None:
        if not self.ended:
            self._unsent += message
            self._sent_at = time.monotonic()
            self._write()

    def _write(self) -> None:
        assert self._loop
        try:
            with suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except ConnectionError:  # reading will find out why
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        part = b""
        with suppress(ConnectionError):
            part = self._socket.recv(_READ_BYTES)
        self.reads += 1
        self._received += part
        while len(self._received) >= _LENGTH.size:
            stop = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
            if len(self._received) < stop:
                break
            message = self._received[_LENGTH.size : stop]
            del self._received[:stop]
            try:
                self._dispatch(*pickle.loads(message))
            except Exception as error:  # as when a process is killed in the middle of a message
                self.end(Died(f"sent a message that cannot be read ({error!r})"))
        if not part:
            self.end(Died("has ended"))

    def _dispatch(self, kind: _Kind, number: int, content: Any) -> None:
        if kind == "call":
            method, arguments = content
            call = functools.partial(getattr(self.served, method) if isinstance(method, str) else method, *arguments)
            if inspect.iscoroutinefunction(call):
                self.answering[number] = asyncio.create_task(self._answer(number, call))
                self.answering[number].add_done_callback(functools.partial(self._answered, number))
            else:
                self.plain_calls.put_nowait((number, call))
        elif kind == "cancel" and number in self.answering:
            self.answering[number].cancel()
        elif kind == "end":
            self.end(Died(content))
        elif kind in ("result", "error") and (answer := self._calls.get(number)) and not answer.done():
            if kind == "result":
                answer.set_result(content)
            else:
                answer.set_exception(content)

    async def _answer(self, number: int, call: Callable[[], Any]) -> None:
        try:
            self.answer(number, await call())
        except Exception as error:
            self.answer(number, error=error)

    def _answered(self, number: int, task: asyncio.Task[None]) -> None:
        if self.answering.pop(number).cancelled():  # the caller is still waiting if the user's code did that
            self.answer(number, error=Died("cancelled a call"))


def framed(kind: _Kind, number: int, content: Any) -> bytes:
    body = pickle.dumps((kind, number, content), pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def hang_up(end: socket.socket) -> None:
    with end, suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)  # a later fork has a copy, so closing alone would not be noticed
