"""Chooses the samples that a page holds: those that were asked for, or else first each step's worst and best group."""

import heapq
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec

from pitstop.errors import InputError
from pitstop.report.groups import GroupPlace, SampleRow, find_groups, read_group
from pitstop.report.transcripts import counts_of, fair_limit, length, messages_of, shortened, text_of
from pitstop.run_folder import Row, RowFile, is_finite

MAX_CHARACTERS = 200_000  # of one sample, which a browser still lays out at once
_LEAST_BYTES = 1000  # of a shortened sample; below that, groups are left out instead
_MAX_GROUPS = 30_000  # more than can fit in a page
_RUNS_OWN, _STEPS_OWN = 0, 1  # the turns of the groups that are shortened rather than left out


@dataclass(frozen=True)
class Selection:
    """Holds what the command line has asked for. By default that is every sample."""

    steps: Sequence[range] = ()
    search: str = ""

    @classmethod
    def parsed(cls, steps: Iterable[str], search: str) -> Self:
        """Reads steps that are written as `57` or `50-60`."""
        ranges = []
        for given in steps:
            found = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", given)
            if not found or int(found[1]) > int(found[2] or found[1]):
                raise InputError(f"--step {given}: give a step such as 57, or a range such as 50-60")
            ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        return cls(ranges, search)

    def __bool__(self) -> bool:
        return bool(self.steps or self.search)

    def has_step(self, step: int) -> bool:
        return not self.steps or any(step in steps for steps in self.steps)


EVERYTHING = Selection()


@dataclass
class Samples:
    """Holds the groups that the page shows, and counts the samples of their file so that it can say what it lacks."""

    groups: list[Row] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)  # by set; training's has no name
    step_totals: dict[int, dict[str, int]] = field(default_factory=dict)  # the same for each step that is shown
    steps: int = 0
    steps_asked: int = 0  # those of them that the selection has
    asked: int = 0  # the samples that the selection matches
    has_extremes: bool = False  # whether the worst and the best group of every step are shown


class _Candidate(NamedTuple):
    """Ranks a group: the lower its `turn`, and then its `spread`, the sooner it gets room."""

    turn: int
    spread: int  # in this order, any number of steps are spread evenly over the run
    group: GroupPlace
    step_totals: dict[str, int]

    @property
    def weight(self) -> int:
        """Returns its claim on room that is short. The few groups that a reader sees first get more."""
        return self.group.samples * (10 if self.turn == _RUNS_OWN else 1)

    @property
    def least_bytes(self) -> int:
        """Returns the room without which it is left out. A group takes a little more of a page than of its file."""
        return min(self.group.bytes + 100 * self.group.samples + 300, self.weight * _LEAST_BYTES)


def embedded(value: Any) -> str:
    """Returns JSON in ASCII with no `<`, so that nothing in it can end its element. A dataclass becomes an object."""
    return json.dumps(value, separators=(",", ":"), default=vars).replace("<", "\\u003c")


def read_samples(file: RowFile, group_size: Callable[[int], Any], room: int, selection: Selection) -> Samples:
    """Chooses the samples that fit in `room` bytes of the page."""
    samples = Samples()
    everything = _candidates(find_groups(file, group_size, selection.search), selection, samples)
    unique: dict[int, _Candidate] = {}
    for each in heapq.nsmallest(_MAX_GROUPS, everything, key=lambda each: each[:2]):
        unique.setdefault(each.group.offset, each)
    candidates = list(unique.values())

    wanted = [each for each in candidates if selection or each.turn <= _STEPS_OWN]
    least = itertools.accumulate(each.least_bytes for each in wanted)
    needed = wanted[: max(1, sum(size <= room for size in least))]
    samples.has_extremes = not selection and len(needed) == len(wanted)
    held, waiting = {}, sum(each.weight for each in needed)
    # The shortest go first, and leave what they do not need to the others.
    for each in sorted(needed, key=lambda each: each.group.bytes / each.weight):
        share = room * each.weight // waiting
        held[each.group.offset], size = _fitted(read_group(file, each.group), share, selection.search)
        room, waiting = room - size, waiting - each.weight
    for each in candidates[len(needed) :]:
        shown, size = _fitted(read_group(file, each.group), math.inf, selection.search)
        if (room := room - size) < 0:
            break
        held[each.group.offset] = shown

    for offset in sorted(held):
        samples.groups.append(held[offset])
        samples.step_totals[held[offset]["step"]] = unique[offset].step_totals
    return samples


def _candidates(groups: Iterable[GroupPlace], selection: Selection, counts: Samples) -> Iterator[_Candidate]:
    """Ranks the groups that the selection matches, some of them twice, and counts all samples on the way."""
    extremes: dict[str, list[GroupPlace]] = {}  # of each set, so far
    totals_at: dict[int, dict[str, int]] = {}  # for the steps of those
    last: list[_Candidate] = []
    for step, of_step in itertools.groupby(groups, lambda group: group.step):
        totals: Counter[str] = Counter()
        sets: dict[str, list[GroupPlace]] = {}
        for group in of_step:
            totals[group.set] += group.samples
            counts.totals[group.set] = counts.totals.get(group.set, 0) + group.samples
            if selection.has_step(step) and (group.matches or not selection.search):
                counts.asked += group.matches or group.samples
                sets.setdefault(group.set, []).append(group)
        spread, last = int(f"{counts.steps:032b}"[::-1], 2), []
        counts.steps += 1
        counts.steps_asked += selection.has_step(step)
        for name, some in sets.items():
            extremes[name] = _extremes([*extremes.get(name, []), *some])
            last += [_Candidate(turn, spread, group, totals) for turn, group in _turns(some)]
        totals_at[step] = totals
        totals_at = {group.step: totals_at[group.step] for group in itertools.chain(*extremes.values())}
        yield from last
    yield from (each._replace(turn=each.turn - 1, spread=0) for each in last)  # the page opens on the last step
    for group in itertools.chain(*extremes.values()):
        yield _Candidate(_RUNS_OWN, 0, group, totals_at[group.step])


def _extremes(groups: list[GroupPlace]) -> list[GroupPlace]:
    """Returns the group with the lowest reward, that with the highest, and that with the longest sample."""
    return [
        min(groups, key=lambda group: (group.lowest, group.total / group.samples)),
        max(groups, key=lambda group: (group.highest, group.total / group.samples)),
        max(groups, key=lambda group: group.longest),
    ]


def _turns(groups: list[GroupPlace]) -> Iterator[tuple[int, GroupPlace]]:
    """Orders a step's groups: the worst and the best, then one for each of the page's other views, then as sampled."""
    worst, best, longest = _extremes(groups)
    differing = itertools.islice((group for group in groups if group.lowest < group.highest), 1)
    cut_off = itertools.islice((group for group in groups if group.cut_off), 1)
    ordered = {group.offset: group for group in (worst, best, *differing, longest, *cut_off, *groups)}
    for place, group in enumerate(ordered.values()):
        yield _STEPS_OWN + (0 if group is best else place), group


def _fitted(rows: list[SampleRow], room: float, keep: str) -> tuple[Row, int]:
    """Returns a group as the page holds it, with its longest texts shortened to fit in `room`, and its size."""
    first, facts = rows[0], list(map(_facts, rows))
    texts = [messages_of(first.prompt), *(row.messages for row in rows)]
    lengths = [min(length(messages), MAX_CHARACTERS) for messages in texts]
    characters = int(min(sum(lengths), max(0, room)))
    while True:  # a character takes from 1 to 12 bytes
        limit = fair_limit(lengths, characters)
        pairs = ((whole, shortened(whole, limit, keep)) for whole in texts)
        prompt, *shown = ({"messages": short, "shortened": short != whole} for whole, short in pairs)
        samples = [known | text for known, text in zip(facts, shown, strict=True)]
        group = {"step": first.step, "set": first.set_name, "task": text_of(first.task_id)[:200]}
        group |= {"prompt": prompt, "samples": samples}
        if (size := len(embedded(group))) <= room or not characters:
            return group, size
        characters = int(characters * max(0, min(0.98, room / size - 0.01)))


def _facts(row: SampleRow) -> Row:
    try:
        versions = msgspec.json.decode(row.versions, type=set[int])
    except msgspec.DecodeError:
        versions = set()
    rewards = row.rewards if isinstance(row.rewards, dict) else {}
    return {
        **{key: value for key, value in (("reward", row.reward), ("advantage", row.advantage)) if is_finite(value)},
        "rewards": [(name, value) for name, value in rewards.items() if is_finite(value)],
        **(counts_of(row.transcript, row.branches) if isinstance(row.transcript, list) else {}),
        "cut": row.stopped is False,
        "tokens": row.tokens,
        "length": row.length,
        "versions": sorted({min(versions), max(versions)}) if versions else [],
    }
