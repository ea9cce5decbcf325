"""Keeps small copies of some of the images that a run's episodes have seen, for its report."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pitstop.errors import InputError
from pitstop.run_folder import thumbnail_path
from pitstop.tasks.episode import Episode

MOST_NEW = 16  # for one step or evaluation
EDGE = 192  # pixels; a thumbnail then takes 2 to 10 kB


def save_thumbnails(run: Path, episodes: Iterable[Episode]) -> None:
    """Writes those that the folder lacks, first for the worst and the best tasks, since a report shows these first."""
    by_task: dict[int, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if (episode.task.images or episode.images) and not episode.failed:
            by_task[episode.task.id].append(episode)
    ranked = sorted(by_task.values(), key=lambda group: statistics.fmean(episode.reward for episode in group))
    in_turn = itertools.chain(*itertools.chain(*zip(ranked, reversed(ranked), strict=True)))
    files = {name: file for episode in in_turn for name, file in (episode.task.images | episode.images).items()}
    lacking = (name for name in files if not thumbnail_path(run, name).exists())
    for name in itertools.islice(lacking, MOST_NEW):
        with suppress(InputError, OSError):  # the report does without
            data, path = files[name].thumbnail(EDGE), thumbnail_path(run, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
