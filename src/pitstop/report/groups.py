"""Finds the groups in a file of samples, in one pass that keeps none of their text."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from pitstop.errors import InputError
from pitstop.report.transcripts import Message, episode_of, length, mentions, messages_of, text_of
from pitstop.run_folder import RowFile, is_finite


class SampleRow(msgspec.Struct):
    """Holds a line of a file of samples. Its versions, one for each token, are most of it and stay unparsed."""

    step: int
    set: Any = ""
    task_id: Any = None
    prompt: Any = ""
    completion: Any = ""
    observation: Any = ""
    transcript: Any = None
    branches: Any = None
    reward: Any = None
    rewards: Any = None
    advantage: Any = None
    stopped: Any = True
    versions: msgspec.Raw = msgspec.Raw(b"[]")

    @property
    def set_name(self) -> str:
        return text_of(self.set or "")[:200]

    @property
    def messages(self) -> list[Message]:
        added = [("reset", text_of(self.observation))] if self.observation else []
        if self.transcript and isinstance(self.transcript, list):
            return added + episode_of(self.transcript, self.branches)
        return messages_of(self.transcript or self.completion)

    @property
    def tokens(self) -> int:
        listed = bytes(self.versions)
        return listed.count(b",") + 1 if listed.startswith(b"[") and listed != b"[]" else 0

    @property
    def length(self) -> int:
        """Returns the tokens, or the characters of a row of validation, which has no versions to count them by."""
        return self.tokens or length(self.messages)


@dataclass(slots=True)
class GroupPlace:
    """Says where a group is in its file, and what it may be chosen for."""

    step: int
    set: str
    offset: int
    samples: int = 0
    bytes: int = 0  # of its lines, without their versions
    lowest: float = math.inf
    highest: float = -math.inf
    total: float = 0.0  # of its rewards
    longest: int = 0
    cut_off: bool = False
    matches: int = 0  # samples that have the words which were searched for


_DECODER = msgspec.json.Decoder(SampleRow)


def find_groups(file: RowFile, group_size: Callable[[int], Any], search: str) -> Iterator[GroupPlace]:
    """Yields the groups. A small dataset may have a task twice in a row, so a group also ends at its step's size."""
    group, key = None, None
    for offset, size, row in _rows(file, 0):
        if not group or key != (row.step, row.set_name, row.task_id) or group.samples == group_size(row.step):
            if group:
                yield group
            group, key = GroupPlace(row.step, row.set_name, offset), (row.step, row.set_name, row.task_id)
        group.samples += 1
        group.bytes += size - len(row.versions)
        if is_finite(row.reward):
            group.lowest, group.highest = min(group.lowest, row.reward), max(group.highest, row.reward)
            group.total += row.reward
        group.longest = max(group.longest, row.length)
        group.cut_off |= row.stopped is False
        if search:
            group.matches += mentions([*messages_of(row.prompt), *row.messages], search)
    if group:
        yield group


def read_group(file: RowFile, group: GroupPlace) -> list[SampleRow]:
    again = RowFile(file.path)  # its damaged lines are counted already
    rows = [row for _, _, row in itertools.islice(_rows(again, group.offset), group.samples)]
    if [row.step for row in rows] != [group.step] * group.samples:
        raise InputError(f"{file.path} changed while it was read, as it does when a run resumes; try again")
    return rows


def _rows(file: RowFile, offset: int) -> Iterator[tuple[int, int, SampleRow]]:
    """Yields each row from `offset` on, after its own offset and its size."""
    for line in file.lines(offset):
        try:
            yield offset, len(line), _DECODER.decode(line)
        except (ValueError, RecursionError):  # only Python's own parser reads NaN, or half of a surrogate pair
            if row := file.parsed(line):
                row["versions"] = msgspec.Raw(json.dumps(row.get("versions", [])))
                yield (
                    offset,
                    len(line),
                    SampleRow(**{key: row[key] for key in SampleRow.__struct_fields__ if key in row}),
                )
        offset += len(line)
