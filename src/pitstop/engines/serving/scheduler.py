"""Batches continuously: between any two tokens, finished sequences leave and waiting ones join."""

import math
import random
from collections import deque
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch

from pitstop.engines.serving.args import Args
from pitstop.engines.serving.model import Batch, RoutedBatch, Runner, check_tokens
from pitstop.engines.serving.sampling import sample
from pitstop.errors import InputError
from pitstop.images import keyed
from pitstop.messages import GenerateRequest
from pitstop.models.image_processor import Pixels
from pitstop.ragged import Ragged
from pitstop.stop_strings import StopStrings
from pitstop.trajectory import NO_VERSION, Sample

_CACHE_MB = 2048  # a server on a GPU has its own default; see device.py
_MOST_STEPS_WAITED = 8  # before a sequence that has room joins the batch
_MOST_IMAGES = 8  # that one step encodes; each costs far more than its tokens, and a long step would pass for a hang
_LEAST_SEQUENCES = 1024  # a cache is no larger than this many of the longest take, or `max_running` if that is more


@dataclass(eq=False)
class Sequence:
    """Tracks one sample of a request while it is generated."""

    request: GenerateRequest
    prompt: np.ndarray  # with the keys of its images
    pixels: tuple[Pixels, ...]  # of those; the runner has them only while something else holds them
    draws: random.Random
    stop: StopStrings | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)
    routing: list[np.ndarray] = field(default_factory=list)  # runs of tokens, as the cache first had them
    stopped: bool = False
    cancelled: bool = False
    stale: bool = False  # its KV cache began under older weights

    @property
    def sample(self) -> Sample:
        sample = Sample.of(self.tokens, self.logprobs, self.versions, self.stopped)
        if self.routing:
            sample = sample.with_routing(np.concatenate(self.routing))
        return sample.with_mask(Ragged.of(self.masks)) if self.request.params.returns_mask else sample

    def take_routing(self, batch: Batch, row: int) -> None:
        """Copies any experts that it asked for and lacks, before it leaves the batch."""
        if self.request.params.routing:
            new = cast(RoutedBatch, batch).routing(row)[sum(map(len, self.routing)) :]
            self.routing.append(new.to("cpu", copy=True).numpy())

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, np.int32)])

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def full_length(self) -> int:
        return len(self.request.prompt) + self.request.params.max_tokens

    @property
    def worth_caching(self) -> bool:
        return not (self.request.last_turn or self.stale)

    @property
    def at_a_stop(self) -> bool:
        """Says whether the newest token is a stop token, or completes a stop string."""
        if self.tokens[-1] in self.request.params.stop_tokens:
            return True
        return bool(self.stop and self.stop.find(self.tokens, len(self.tokens) - 1))

    @property
    def left(self) -> int:
        return 0 if self.stopped or self.cancelled else self.request.params.max_tokens - len(self.tokens)


class Scheduler:
    """Admits waiting sequences as the cache allows, and samples a token for each running one at every step.

    `add` may be called from any thread; everything else belongs to the engine's thread.
    """

    def __init__(self, runner: Runner, args: Args) -> None:
        self._runner, self._args = runner, args
        self._waiting: deque[Sequence] = deque()
        self._running: list[tuple[list[Sequence], Batch]] = []
        self._steps_waited = 0  # by the queue, since sequences last joined
        self.version = NO_VERSION
        self._batch_tokens = self._cache_tokens = ((args.cache_mb or _CACHE_MB) << 20) // runner.token_bytes
        if not args.cache_mb:  # a sequence may take more alone; host memory costs nothing until it is touched
            self._cache_tokens = max(self._batch_tokens, runner.cache_tokens(1, runner.context or 0))
        fullest = runner.cache_tokens(max(args.max_running, _LEAST_SEQUENCES), runner.context or self._cache_tokens)
        runner.reserve(min(self._cache_tokens, fullest), budget=min(self._batch_tokens, fullest))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(
        self, request: GenerateRequest, stop: StopStrings | None = None, pixels: tuple[Pixels, ...] = ()
    ) -> list[Sequence]:
        length = len(request.prompt) + request.params.max_tokens
        check_tokens(self._runner, int(request.prompt.max()), length, "max_tokens")
        if request.params.routing and not getattr(self._runner, "records_routing", False):
            raise InputError("this engine was not started to record each token's experts")
        if (needed := self._runner.cache_tokens(1, length)) > self._cache_tokens:
            megabytes = math.ceil(needed * self._runner.token_bytes / 2**20)
            raise InputError(
                f"the prompt and max_tokens come to {length} tokens, more than the engine's KV cache holds; lower "
                f"max_tokens, or set engine.args.cache_mb to {megabytes} or more"
            )
        prompt = keyed(request.prompt, request.images)
        sequences = [Sequence(request, prompt, pixels, random.Random(seed), stop) for seed in request.seeds]
        self._waiting.extend(sequences)
        return sequences

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Gives every running sequence one more token. Returns those that have ended."""
        for sequences, batch in self._running:
            batch.advance([sequence.tokens[-1] for sequence in sequences])
        if self._worth_a_pass() and (joining := self._admit()):
            contexts, self._steps_waited = [sequence.context for sequence in joining], 0
            sampled = [len(sequence.tokens) for sequence in joining]
            if self._running and self._running[0][1].join(contexts, sampled):
                self._running[0][0].extend(joining)
            else:
                self._running.append((joining, self._runner.prefill(contexts, sampled)))

        ended, running = [], []
        for sequences, batch in self._running:
            self._extend(sequences, batch.logits)
            left = [sequence.left for sequence in sequences]  # read once: another thread may cancel
            rows = [row for row, more in enumerate(left) if more]
            leaving = [row for row, more in enumerate(left) if not more]
            for row in leaving:
                sequences[row].take_routing(batch, row)
                ended.append(sequences[row])
            batch.keep(rows, to_cache=[row for row in leaving if sequences[row].worth_caching])
            if rows:
                running.append(([sequences[row] for row in rows], batch))
        self._running = running
        return ended

    def retract(self) -> None:
        """Drops every cache, prefixes too. Running sequences go back to the head of the queue with their tokens."""
        self._waiting.extendleft(reversed([sequence for sequences, _ in self._running for sequence in sequences]))
        for sequences, batch in self._running:
            for row, sequence in enumerate(sequences):
                sequence.take_routing(batch, row)
                sequence.stale = False
            batch.keep([])
        self._running = []
        self._runner.clear_prefixes()

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. Running sequences keep their own cache, which will never enter that."""
        for sequences, _ in self._running:
            for sequence in sequences:
                sequence.stale = True
        self._runner.clear_prefixes()

    def _worth_a_pass(self) -> bool:
        """Says whether the waiting sequences have lost as many steps as their pass would cost the running ones.

        Episodes come back from their tools one by one. If each joined at once, those passes would outnumber the steps.
        """
        self._steps_waited = self._steps_waited + 1 if self._waiting else 0
        running = sum(len(sequences) for sequences, _ in self._running)
        ready = min(len(self._waiting), self._args.max_running - running)
        return ready * self._steps_waited >= running or self._steps_waited >= _MOST_STEPS_WAITED

    def _admit(self) -> list[Sequence]:
        running = [sequence for sequences, _ in self._running for sequence in sequences]
        longest = max((sequence.full_length for sequence in running), default=0)
        joining: list[Sequence] = []
        contexts = widest = images = 0
        while self._waiting:
            sequence = self._waiting[0]
            if sequence.cancelled:
                self._waiting.popleft()
                continue
            rows, longest = len(running) + len(joining) + 1, max(longest, sequence.full_length)
            fits = rows <= self._args.max_running and self._runner.cache_tokens(rows, longest) <= self._batch_tokens
            if rows > 1 and not fits:
                break
            shares_prompt = joining and joining[-1].request is sequence.request and not sequence.tokens
            if not shares_prompt:
                cached = self._runner.cached(sequence.context)
                contexts, widest = contexts + 1, max(widest, sequence.length - cached)
                images += sum(image.stop > cached for image in sequence.request.images)
                if contexts > 1 and (contexts * widest > self._args.max_prefill_tokens or images > _MOST_IMAGES):
                    break
            joining.append(self._waiting.popleft())
        # The last bits of a row depend on its place in the batch, so that must not depend on who arrived first.
        return sorted(joining, key=lambda sequence: (sequence.prompt.tobytes(), sequence.request.seeds))

    def _extend(self, sequences: list[Sequence], logits: torch.Tensor) -> None:
        settings = [sequence.request.params for sequence in sequences]
        tokens, logprobs, masks = sample(logits, settings, [sequence.draws.random() for sequence in sequences])
        for sequence, token, logprob in zip(sequences, tokens, logprobs, strict=True):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.versions.append(self.version)
            sequence.stopped = sequence.at_a_stop
        for row, mask in masks.items():
            sequences[row].masks.append(mask)
