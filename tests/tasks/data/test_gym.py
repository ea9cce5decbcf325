import pytest

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.dataset import read_tasks
from tests.tasks.rewards.test_rewards import totals


def read(source):
    return read_tasks(source, DataConfig(train=source))


def test_generated_tasks_repeat_and_are_scored_by_their_own_scorer():
    tasks = read("gym:chain_sum?size=5&max_terms=3")
    prompts = [task.prompt for task in tasks]
    assert len(tasks) == 5 and prompts == [task.prompt for task in read("gym:chain_sum?size=5&max_terms=3")]
    assert prompts != [task.prompt for task in read("gym:chain_sum?size=6&max_terms=3")][:5]
    answer = tasks[0].answer
    assert totals(["gym"], [answer, f"<think>1</think><answer>{answer}</answer>", "no"], tasks) == [1, 1, 0]
    thought = f"<think><answer>{answer}</answer>"
    assert totals(["gym"], [thought, f"{thought}</think>no"], tasks) == [0, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gym:chain_sums", "it has chain_sum"),
        ("gym:chain_sum?sise=3", "no setting 'sise'"),
        ("gym:chain_sum?size=many", "size should be a valid integer"),
        ("gym:chain_sum?min_terms=9&max_terms=2", "max_terms must be"),
    ],
)
def test_a_bad_source_names_the_cause(source, message):
    with pytest.raises(InputError, match=message):
        read(source)
