"""The weight version of each token, from the spans in which SGLang and vLLM report it."""

from collections.abc import Iterable

import msgspec

from pitstop.protocols import NO_VERSION


class Span(msgspec.Struct):
    version: str  # the server's own label until the first commit
    start: int
    end: int


def versions_of(spans: Iterable[Span]) -> list[int]:
    numbered = ((int(span.version) if span.version.isdecimal() else NO_VERSION, span) for span in spans)
    return [version for version, span in numbered for _ in range(span.start, span.end)]
