"""Defines tokens on their way from an engine to the trainer: a `Sample`, a `Trajectory` and an `Example`.

All three hold arrays, compare by identity, and travel as they are. Each checks its arrays when it is made or decoded,
and also takes lists for them. Treat an array as read-only, since several objects may share it.
"""

import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from numpy.typing import ArrayLike

from pitstop.images import Image, check_places, keyed
from pitstop.ragged import Ragged

NO_VERSION = -1  # of tokens that were sampled before the first refit
# The names of the extras.
SAMPLING_MASK = "sampling_mask"  # for each sampled token, the ids that top-k and top-p had left
ROUTED_EXPERTS = "routed_experts"  # each token's experts, as [tokens, layers, experts per token]
Extras = dict[str, Any]  # each is an array or a `Ragged`; msgspec cannot decode a union of those


class TokenSpan(NamedTuple):
    """Says that one version of the weights sampled `tokens[start:stop]`."""

    start: int
    stop: int
    version: int


class Sample(msgspec.Struct, frozen=True, eq=False):
    """Holds one reply of an engine.

    An array in `extras` has a row for each sampled token, or for each token of the prompt and the sample, as routed
    experts do. The model never reads the last token, so that row may then hold anything. A `Ragged`, such as a sampling
    mask, has a row for each sampled token.
    """

    tokens: np.ndarray  # int32
    logprobs: np.ndarray  # float32; of the distribution that was sampled, after temperature
    spans: list[TokenSpan]  # in order; together they cover the tokens
    stopped: bool = False  # the last token is a stop token, or completes a stop string
    extras: Extras = {}

    def __post_init__(self) -> None:
        force_setattr(self, "tokens", token_array(self.tokens))
        force_setattr(self, "logprobs", np.asarray(self.logprobs, np.float32))
        _check_rows("logprobs", self.logprobs, len(self.tokens))
        _check_spans(self.spans, 0, len(self.tokens))
        if _covered(self.spans) != len(self.tokens):
            raise ValueError(f"the spans of a sample must cover its {len(self.tokens)} tokens")
        _check_ragged(self.extras, len(self.tokens))

    @classmethod
    def of(cls, tokens: ArrayLike, logprobs: ArrayLike, versions: ArrayLike, stopped: bool = False) -> Self:
        """Builds a sample from a version for each token."""
        versions = np.asarray(versions, np.int64)
        starts = np.flatnonzero(np.diff(versions, prepend=versions[:1] - 1)).tolist()
        bounds = itertools.pairwise([*starts, len(versions)])
        spans = [TokenSpan(start, stop, int(versions[start])) for start, stop in bounds]
        return cls(np.asarray(tokens), np.asarray(logprobs), spans, stopped)

    @property
    def versions(self) -> np.ndarray:
        """Returns the version that sampled each token."""
        return _versions(self.spans)

    def with_mask(self, mask: Ragged) -> Self:
        """Returns this sample with its sampling mask."""
        return type(self)(self.tokens, self.logprobs, self.spans, self.stopped, self.extras | {SAMPLING_MASK: mask})

    def with_routing(self, read: np.ndarray) -> Self:
        """Returns this sample with the experts of the tokens that were read: the prompt's, and its own but the last.

        A dense layer has zeros. The ids are sorted, so that equal sets are equal.
        """
        ids = np.zeros((len(read) + 1, *read.shape[1:]), np.uint8 if read.itemsize == 1 else np.int16)
        ids[:-1] = read
        ids.sort()
        return type(self)(self.tokens, self.logprobs, self.spans, self.stopped, self.extras | {ROUTED_EXPERTS: ids})

    def stopped_after(self, length: int) -> Self:
        """Returns the sample that the engine would have given, had it stopped after so many tokens."""
        spans = [span._replace(stop=min(span.stop, length)) for span in self.spans if span.start < length]
        surplus = len(self.tokens) - length
        extras = {name: rows[: len(rows) - surplus] for name, rows in self.extras.items()}
        return type(self)(self.tokens[:length], self.logprobs[:length], spans, True, extras)

    def without_end(self, ends: Container[int]) -> list[int]:
        """Returns the tokens, less the last if the sample stopped at it and it is one of `ends`."""
        tokens = self.tokens.tolist()
        return tokens[:-1] if self.stopped and tokens and tokens[-1] in ends else tokens


class Trajectory(msgspec.Struct, frozen=True, eq=False):
    """Holds one context as the model saw it: a prompt, then sampled and given tokens by turns.

    An array in `extras` has a row for each sampled token, or for each token. The first token is never sampled, so the
    number of rows tells which.
    """

    tokens: np.ndarray  # int32
    spans: list[TokenSpan]  # the sampled tokens, in order
    logprobs: np.ndarray  # float32; one for each sampled token, or none in a call that does not read them
    extras: Extras = {}
    images: list[Image] = []  # in order

    def __post_init__(self) -> None:
        force_setattr(self, "tokens", token_array(self.tokens))
        force_setattr(self, "logprobs", np.asarray(self.logprobs, np.float32))
        _check_spans(self.spans, 1, len(self.tokens))
        check_places(self.images, len(self.tokens))
        if self.logprobs.shape != (0,):
            _check_rows("logprobs", self.logprobs, self.sampled_count)
        _check_ragged(self.extras, self.sampled_count)
        for name, rows in self.extras.items():
            if isinstance(rows, np.ndarray) and rows.shape[:1] not in ((len(self.tokens),), (self.sampled_count,)):
                raise ValueError(
                    f"the extra {name!r} has the shape {rows.shape}, but needs a row for each of {len(self.tokens)} "
                    f"tokens or of {self.sampled_count} sampled tokens"
                )

    @classmethod
    def of(cls, prompt: ArrayLike, sample: Sample, images: Sequence[Image] = ()) -> Self:
        prompt = token_array(prompt)
        spans = _shifted(sample.spans, len(prompt))
        return cls(np.concatenate([prompt, sample.tokens]), spans, sample.logprobs, sample.extras, list(images))

    def extended(self, given: ArrayLike, sample: Sample, images: Sequence[Image] = ()) -> Self:
        """Returns this context with one more turn: the given tokens, and then the sample that followed them.

        `images` are those among the given tokens, with their places in the whole context.
        """
        if sample.extras.keys() != self.extras.keys():
            raise ValueError(f"a turn has the extras {list(sample.extras)}, but those before had {list(self.extras)}")
        tokens = np.concatenate([self.tokens, token_array(given), sample.tokens])
        spans = self.spans + _shifted(sample.spans, len(tokens) - len(sample.tokens))
        extras: Extras = {}
        unread = len(self.tokens) - 1
        for name, rows in self.extras.items():
            if isinstance(rows, Ragged):
                extras[name] = Ragged.concatenate([rows, sample.extras[name]])
            elif len(rows) == len(self.tokens):
                extras[name] = np.concatenate([rows[:unread], sample.extras[name][unread:]])
            else:
                extras[name] = np.concatenate([rows, sample.extras[name]])
        return type(self)(
            tokens, spans, np.concatenate([self.logprobs, sample.logprobs]), extras, [*self.images, *images]
        )

    @property
    def sampled_count(self) -> int:
        return _covered(self.spans)

    @property
    def mask(self) -> np.ndarray:
        """Returns for each token whether it was sampled."""
        mask = np.zeros(len(self.tokens), bool)
        for span in self.spans:
            mask[span.start : span.stop] = True
        return mask

    @property
    def keys(self) -> np.ndarray:
        """Returns a number for each token, by which trajectories share a prefix. Its low 32 bits are the token's id.

        The high bits are a hash of its routed experts, if those are replayed. An image's placeholders have that image's
        key in place of their id.
        """
        keys = keyed(self.tokens, self.images).astype(np.int64)
        if ROUTED_EXPERTS in self.extras:
            keys ^= _hashes(self.extras[ROUTED_EXPERTS]) << 32
        return keys

    @property
    def sampled_tokens(self) -> np.ndarray:
        """Returns the ids of the sampled tokens."""
        return self.tokens[self.mask]

    @property
    def versions(self) -> np.ndarray:
        """Returns the version that sampled each sampled token."""
        return _versions(self.spans)

    @property
    def first_versions(self) -> np.ndarray:
        """Returns for each sampled token the version that began its turn, which is the oldest in a kept KV cache."""
        turns: list[TokenSpan] = []
        for span in self.spans:
            turns.append(span._replace(version=turns[-1].version) if turns and turns[-1].stop == span.start else span)
        return _versions(turns)


class Example(msgspec.Struct, eq=False, omit_defaults=True):
    """Holds an episode to learn from. The controller fills it in as a step goes on.

    Each array has a value for each sampled token, one segment after another.
    """

    segments: list[Trajectory]
    weight: float = 1.0  # of each token in the loss
    advantages: Any = 0.0  # an array, or one number for all tokens
    old: np.ndarray | None = None  # logprobs before the batch's first update; None while the policy has not moved
    reference: np.ndarray | None = None  # logprobs under the reference model, or the teacher
    returns: np.ndarray | None = None  # what the value model should predict
    log_ratio: float | None = None  # of the whole episode, for a loss with one ratio for an episode of several segments
    sampling_log_ratio: float | None = None  # likewise, of the old policy to the engine
    values: np.ndarray | None = None  # what the value model predicted before the batch's first update
    # The rest stays in the controller.
    reward: float = 0.0
    longest_turn: int = 0  # in sampled tokens
    latest: np.ndarray | None = None  # logprobs, as the last update that took this example found them

    def __post_init__(self) -> None:
        self.advantages = self._checked("advantages") if np.ndim(self.advantages) else float(self.advantages)
        for name in ("old", "reference", "returns", "values", "latest"):
            setattr(self, name, self._checked(name))

    @property
    def sampled_count(self) -> int:
        return sum(segment.sampled_count for segment in self.segments)

    @property
    def logprobs(self) -> np.ndarray:
        """Returns the engine's logprobs."""
        return joined([segment.logprobs for segment in self.segments])

    @property
    def mean_advantage(self) -> float:
        """Returns the mean of the advantages, or 0 if any is not finite."""
        return float(np.mean(self.advantages)) if np.isfinite(self.advantages).all() else 0.0

    @property
    def is_finite(self) -> bool:
        """Says whether all is finite that the trainer would get."""
        given = (self.advantages, self.old, self.reference, self.returns, self.log_ratio, self.sampling_log_ratio)
        return all(np.isfinite(values).all() for values in given if values is not None)

    def by_segment(self) -> Iterator[Self]:
        """Yields an example for each segment, with views of the arrays that the trainer reads."""
        whole: list[Any] = [self.advantages, self.old, self.reference, self.returns, self.values]
        stop = 0
        for segment in self.segments:
            start, stop = stop, stop + segment.sampled_count
            advantages, old, reference, returns, values = (
                each[start:stop] if np.ndim(each) else each for each in whole
            )
            ratios = self.log_ratio, self.sampling_log_ratio
            yield type(self)([segment], self.weight, advantages, old, reference, returns, *ratios, values)

    def _checked(self, name: str) -> np.ndarray | None:
        if getattr(self, name) is None:
            return None
        values = np.asarray(getattr(self, name))
        _check_rows(name, values, self.sampled_count)
        return values


def token_array(tokens: ArrayLike) -> np.ndarray:
    """Returns token ids as int32, without a copy if they already are. Raises ValueError for anything but ids."""
    array = np.asarray(tokens)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"tokens must be a list of integers, not {array.dtype} with the shape {array.shape}")
    if array.size and (array.min() < 0 or array.max() >= 2**31):
        raise ValueError(f"token {array.min() if array.min() < 0 else array.max()} is outside any vocabulary")
    return array.astype(np.int32, copy=False)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates arrays. A single one is returned without a copy."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _hashes(rows: np.ndarray) -> np.ndarray:
    """Returns 31 bits for each row: the highest of a sum of its words, each times a random factor."""
    data = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    words = data.view(f"u{math.gcd(data.shape[1], 4)}")
    return (np.einsum("ij,j", words, _factors(words.shape[1])) >> 33).astype(np.int64)


@functools.cache
def _factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def _covered(spans: Sequence[TokenSpan]) -> int:
    return sum(span.stop - span.start for span in spans)


def _versions(spans: Sequence[TokenSpan]) -> np.ndarray:
    runs = [np.full(span.stop - span.start, span.version, np.int64) for span in spans]
    return joined(runs) if runs else np.zeros(0, np.int64)


def _shifted(spans: Sequence[TokenSpan], by: int) -> list[TokenSpan]:
    return [TokenSpan(span.start + by, span.stop + by, span.version) for span in spans]


def _check_spans(spans: Sequence[TokenSpan], first: int, length: int) -> None:
    for span in spans:
        if not first <= span.start < span.stop <= length:
            raise ValueError(f"{span} is empty, or does not lie between tokens {first} and {length}")
        first = span.stop


def _check_ragged(extras: Extras, count: int) -> None:
    for name, rows in extras.items():
        if not (isinstance(rows, np.ndarray) or (isinstance(rows, Ragged) and len(rows) == count)):
            raise ValueError(f"the extra {name!r} must be an array, or ragged with a row for each of {count} tokens")


def _check_rows(name: str, values: np.ndarray, count: int) -> None:
    if values.shape != (count,):
        raise ValueError(f"{name} has the shape {values.shape}, but needs a value for each of {count} sampled tokens")
