import asyncio
import functools
import itertools
import math
import multiprocessing
import os
import re
import threading

import pytest

from pitstop import concurrency
from pitstop.errors import RewardError
from pitstop.rollout.scores import Scorer
from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.reward import close_rewards, load_rewards
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import config_for

TASK = Task(0, "tasks.jsonl, line 1", "What?", "7", {"question": "What?", "level": 3})
CHAT = Task(0, "tasks.jsonl, line 1", [{"role": "user", "content": "What?"}], "7", {"solution": "7"})


def episode(text, task=TASK, reward=None):
    """Each character is a token, sampled by version 4."""
    sample = Sample.of(list(text.encode()), [0.0] * len(text), [4] * len(text), stopped=True)
    messages = [{"role": "assistant", "content": text}]
    rewards = {} if reward is None else {"environment": reward}
    return Episode(task, [Trajectory.of([1, 2], sample)], text, messages, stopped=True, rewards=rewards)


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setattr(concurrency, "FIRST_PAUSE_S", 0.001)


def scored(given, texts=("seven",), tasks=(TASK,), own_reward=None, failures=None, plan=None, sections=(), **settings):
    """Returns an episode for each text, having checked the rewards as a run does."""
    config = config_for("unused", reward={"functions": []} | settings, **dict(sections))
    rewards = load_rewards(config, given)

    async def score():
        for reward in rewards:
            await reward.signature()
        for reward in rewards:
            await reward.check(tasks)
        if plan is not None:
            plan.extend(map(str, rewards))
        scorer = Scorer(rewards, config, ([] if failures is None else failures).append)
        return await scorer.scored(asyncio.sleep(0, [episode(text, tasks[0], own_reward) for text in texts]), 0)

    try:
        return asyncio.run(score())
    finally:
        close_rewards(rewards)


def scores(*arguments, **settings):
    return [(each.reward, each.rewards) for each in scored(*arguments, **settings)]


def totals(*arguments, **settings):
    """Gives "failed" for an episode that has."""
    episodes = scored(*arguments, **settings)
    assert all(math.isnan(each.reward) == each.failed for each in episodes)
    return ["failed" if each.failed else each.reward for each in episodes]


@pytest.fixture
def written(tmp_path):
    def written(source, names="f"):
        (tmp_path / "mine.py").write_text(source)
        return [f"{tmp_path}/mine.py:{name}" for name in names]

    return written


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(level, completion): return level * len(completion)", 15),
        ("async def f(*, answer, prompt, stopped): return stopped and prompt == 'What?' and answer == '7'", 1),
        ("def f(completion, weight=2, **rest): return weight * rest['level']", 6),
        ("def f(transcript, completion_tokens): return 10 * len(transcript) + completion_tokens", 15),
        ("import asyncio\ndef f(): return asyncio.sleep(0, 2)", 2),
        ("import asyncio\ndef f(): return asyncio.run(asyncio.sleep(0, 2))", 2),
    ],
)
def test_a_reward_gets_the_arguments_it_declares(written, source, expected):
    assert totals(written(source)) == [expected]


def test_a_column_reaches_a_reward_in_any_letter_case():
    tasks = [Task(0, "", "What?", "7", {"Max Words": 3, "Data_Source": "quiz", "Level": 1, "LEVEL": 2})]
    assert totals([lambda completion, max_words=0: max_words], tasks=tasks) == [3]
    assert totals([lambda completions, **columns: columns["max_words"]], tasks=tasks) == [3]
    assert totals([lambda solution_str, data_source: data_source == "quiz"], tasks=tasks) == [1]
    with pytest.raises(RewardError, match=r"takes level, .* Level, LEVEL"):
        totals([lambda level: level], tasks=tasks)


def test_a_column_named_transcript_keeps_its_name():
    task = Task(0, "", "What?", "7", {"transcript": "hello", "completion": "theirs"})
    assert totals([lambda transcript, completion: (transcript, completion) == ("hello", "seven")], tasks=[task]) == [1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(completion): return float('nan')", "mine.py:f returned nan"),
        ("def f(completion): pass", "mine.py:f returned None"),
        ("def f(completion): return '1'", "returned '1'"),
        ("def f(prompt):\n    return int(prompt)", r"(?s)f raised ValueError.*line 2: return int.*completion '7'"),
        ("async def f(completion):\n    raise SystemExit", r"(?s)f raised SystemExit.*line 2.*a trial call"),
        ("import asyncio\nasync def f(): raise asyncio.CancelledError", "f raised CancelledError"),
        ("class TimedOut(BaseException): ...\ndef f(): raise TimedOut", r"(?s)f raised TimedOut.*line 2"),
        ("class TimedOut(BaseException): ...\nasync def f(): raise TimedOut", r"(?s)f raised TimedOut.*line 2"),
        ("import os\ndef f(): os._exit(3)", "f did not return: its process exited with code 3"),
        ("import os\nos.kill(os.getpid(), 9)", "f could not be loaded: its process was ended by signal 9"),
        ("def f(text): return 1", "takes text, which .* it can take completion, prompt"),
        ("def f(completions, solution): return [1]", "takes solution, which .* it can take answer, question"),
        ("def f(completions): return 1", "returned 1, which is not a list of 1"),
        ("def f(completions): return [float('nan')]", "holds a value that is not a finite number"),
        ("def f(solution_str): return {'acc': 1}", 'which has no "score"'),
        ("def g(completion): return 1", "has no function 'f'; it has g"),
        ("import no_such_module", "raised ModuleNotFoundError"),
        ("def f(:", "raised SyntaxError"),
    ],
)
def test_a_bad_reward_is_an_error_that_names_it(written, source, message):
    with pytest.raises(RewardError, match=message):
        scored(written(source))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"given": ["maths"]}, "unknown reward 'maths'; use math"),
        ({"given": ["/no/such.py:f"]}, "does not exist"),
        ({"given": ["exact"], "functions": ["exact"]}, "exact is listed twice"),
        ({"given": ["exact"], "batched": ["judge"]}, "names 'judge', but the rewards are: exact"),
        ({"given": [5]}, "not 5"),
        ({"given": ["exact", "length"], "weights": [1.0]}, r"has 1 for 2 rewards \(exact, length\)"),
        ({"given": ["regex:(a"]}, "'\\(a' is not a regular expression"),
        ({"given": ["regex:\boxed"]}, "single quotes"),
        ({"given": ["regex"], "tasks": [TASK, Task(1, "line 2", "What?", "[", {})]}, "line 2: '.' is not a regular"),
        ({"given": ["exact"], "tasks": [TASK, Task(1, "line 2", "What?", {}, {})]}, "line 2: the answer {} is not"),
        *(
            ({"given": ["math"], "tasks": [TASK, Task(1, "line 2", "What?", answer, {})]}, "line 2")
            for answer in [None, "", "Working.\n#### ", float("nan"), ["1", "2"]]
        ),
    ],
)
def test_what_could_never_score_is_refused(settings, message):
    with pytest.raises(RewardError, match=message):
        scored(**settings)


@pytest.mark.parametrize(
    ("spec", "answer", "expected"),
    [
        ("exact", "Paris", {" Paris\n": 1, "paris": 0, "It is Paris": 0, "<think>Rome?</think>\nParis": 1}),
        ("exact", [7, "seven"], {"7": 1, "seven": 1, "7.0": 0}),
        ("regex", r"\bcolou?r\b", {"A colour.": 1, "colours": 0}),
        ("regex:^<a>.*</a>$", None, {"<a>x\ny</a>": 1, "So <a>x</a>": 0}),
        (r"regex:A: (?P<answer>\w+)", "B", {"A: C, or A: B": 1, "A: B, or A: C": 0, "B": 0}),
        ("exact", "Paris", {"<think>Paris": 0, "Rome?</think>Paris": 1}),
        ("regex", "red", {"<think>red": 0, "<think>red</think>blue": 0, "<think>blue</think>red": 1}),
        ("regex:^<a>", None, {"<think>x</think>\n<a>": 1, "<think><a>": 0}),
        ("regex:^<think>.*</think>", None, {"<think>x</think>y": 1, "y": 0}),
        (r"regex:A: (?P<answer>\w+)", "B", {"<think>A: B": 0, "<think>A: B</think>C": 0, "A: C</think>A: B": 1}),
        ("length", None, {"x" * 64: -0.25, "x" * 256: -1}),
    ],
)
def test_a_built_in_reward_scores_under_its_own_name(spec, answer, expected):
    found = scores([spec], list(expected), [Task(0, "", "What?", answer, {})])
    assert found == [(value, {spec.partition(":")[0]: value}) for value in expected.values()]


def test_weights_count_in_the_total_and_not_in_what_is_logged():
    def times(factor, completion):
        return factor * len(completion)

    given = [lambda: 1, lambda: 2, functools.partial(times, 3)]
    [score] = scores(given, ["7"], functions=["exact"], weights=[1.0, 10.0, 0.0, -0.5])
    assert score == (9.5, {"exact": 1, "lambda": 1, "lambda_2": 2, "times": 3})


def test_an_environments_reward_is_added():
    assert scores(["exact"], ["7"], own_reward=0.5, weights=[2.0]) == [(2.5, {"environment": 0.5, "exact": 1})]


def test_a_closure_needs_no_pickling_and_keeps_its_state_if_it_has_one_process():
    lock, seen = threading.Lock(), []

    def remembers(completion):
        with lock:
            seen.append(completion)
        return len(seen)

    assert totals([remembers], ["a", "b"], batched=["remembers"]) == [2, 3]  # after the trial call


COUNTED = """
import asyncio, pathlib, time
events = pathlib.Path(__file__).with_name("events")

def note(event):
    with events.open("a") as file:
        print(event, file=file)

def has_company():
    return len(events.read_text().split()) >= 2 + {concurrency}

def f(completion):
    note(1)
    while completion != "7" and not has_company():
        time.sleep(0.05)
    time.sleep(0.05)
    note(-1)
    return 1

async def g(completion):
    note(1)
    while completion != "7" and not has_company():
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.05)
    note(-1)
    return 1
"""


@pytest.mark.parametrize("name", "fg")
@pytest.mark.parametrize(("settings", "most"), [({}, 16), ({"concurrency": 3}, 3)])
def test_as_many_calls_run_at_once_as_concurrency_allows(written, tmp_path, name, settings, most):
    assert totals(written(COUNTED.format(concurrency=most), name), ["a"] * 20, **settings) == [1] * 20
    assert max(itertools.accumulate(map(int, (tmp_path / "events").read_text().split()))) == most


@pytest.mark.parametrize("kind", ["def f(): return time.sleep(0.1) or 1", "async def f(): return await sleep(0.1, 1)"])
def test_waiting_for_a_turn_is_not_part_of_the_time_limit(written, kind):
    given, failures = written(f"import time\nfrom asyncio import sleep\n{kind}"), []
    assert totals(given, ["a"] * 9, concurrency=1, timeout_s=0.6, failures=failures) == [1] * 9 and not failures


def test_different_functions_run_side_by_side():
    both = multiprocessing.Barrier(2)
    given = [lambda completion: completion != "7" and both.wait(30) for _ in range(2)]
    assert totals(given, concurrency=1) == [1]


LOADS = """
import functools, os, pathlib, time, torch

@functools.cache
def model():
    with pathlib.Path(__file__).with_name("loads").open("a") as file:
        print(os.getpid(), file=file)
    return {model}

{at_import}
def f(): return time.sleep(0.1) or model() is not None
def g(): return f()
"""


@pytest.mark.parametrize(
    ("model", "at_import", "reason"),
    [("torch.nn.Linear(2, 2)", "", "loads a model"), ("b'x' * 520_000_000", "model()", "loads 0.")],
)
def test_a_file_that_loads_something_large_does_so_once(written, tmp_path, model, at_import, reason):
    given, plan = written(LOADS.format(model=model, at_import=at_import), "fg"), []
    assert totals(given, ["a"] * 3, plan=plan) == [2] * 3 and len((tmp_path / "loads").read_text().split()) == 1
    assert [f"(in one process, since its file {reason}" in line for line in plan] == [True, True]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_of_a_file_is_neither_imported_nor_called_in_the_controller(written, kind):
    given = written(f"import os\nassert os.getpid() != {os.getpid()}\n{kind} f(): return os.getpid()")
    assert totals(given) not in ([os.getpid()], ["failed"])


def test_a_call_that_fails_is_tried_again_and_reported_with_its_traceback():
    calls = itertools.count(1)

    def judge():
        if next(calls) % 3:
            raise ConnectionError("HTTP 500")
        return 1

    failures = []
    assert totals([judge], concurrency=1, failures=failures) == [1] and len(failures) == 2
    assert "HTTP 500" in str(failures[0]) and "line 1" in str(failures[0]) and "in judge" in failures[0].__notes__[0]
    with pytest.raises(RewardError, match="a trial call"):
        totals([judge], retries=1)


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("harm", ["1 / 0", "None", "os._exit(1)", "sum(range(10**15))"])
def test_a_bad_completion_fails_alone(written, kind, harm):
    given = [*written(f"import os\n{kind} f(completion): return {harm} if completion == 'bad' else 1"), "length"]
    assert totals(given, ["a", "bad", "b"], weights=[1.0, 0.0], timeout_s=0.5, retries=1) == [1, "failed", 1]


def test_a_bad_completion_does_not_take_its_list_with_it_and_the_others_are_still_compared():
    def rank(completions):
        numbers = list(map(int, completions))
        return [sorted(numbers).index(number) for number in numbers]

    assert totals([rank], ["5", "bad", "3", "9"]) == [1, "failed", 0, 2]


CRASHES = """import asyncio, os
async def f(completion):
    if completion == "bad":
        os._exit(1)
    return await asyncio.sleep(0.05, 1)

async def g(completions):
    return [await f(completion) for completion in completions]
"""


@pytest.mark.parametrize("name", "fg")
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("retries", [0, 2])
def test_a_completion_that_ends_an_async_functions_process_costs_no_other_call_a_try(written, name, batched, retries):
    settings = {"batched": [name] if batched else [], "retries": retries}
    assert totals(written(CRASHES, name), ["a", "bad", "b"], **settings) == [1, "failed", 1]


def test_an_async_callable_runs_in_the_callers_process_for_all_samples_at_once():
    class Judge:
        def __init__(self):
            self.seen, self.both = [], asyncio.Barrier(2)

        async def __call__(self, completion):
            self.seen.append(completion)
            return completion != "7" and await self.both.wait()

    assert sorted(totals([judge := Judge()], ["a", "b"])) == [0, 1] and judge.seen == ["7", "a", "b"]


@pytest.mark.parametrize("task", [TASK, CHAT])
def test_a_trl_function_gets_what_trl_passes(task):
    passed = {}

    async def spy(prompts, completions, **rest):
        passed.update(rest, prompts=prompts, completions=completions)
        return [0.0] * len(completions)

    scored([spy], ["a", "bc"], [task])
    said = ["a", "bc"] if task is TASK else [[{"role": "assistant", "content": text}] for text in ("a", "bc")]
    assert passed.pop("trainer_state").global_step == 4 and passed.pop("log_extra") and passed.pop("log_metric")
    columns = {name: [value] * 2 for name, value in (task.columns | {"answer": "7"}).items()}
    assert passed == columns | {"prompts": [task.prompt] * 2, "completions": said, "completion_ids": [[97], [98, 99]]}


@pytest.mark.parametrize("prompt", [TASK.prompt, CHAT.prompt])
def test_trls_own_rewards_run_unchanged(prompt):
    from trl.rewards import get_soft_overlong_punishment

    given = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward", get_soft_overlong_punishment(30, 20)]
    texts = [r"<think>x</think>\boxed{0.5}", r"\boxed{2}"]
    found = scored(given, texts, [Task(0, "", prompt, None, {"solution": r"$\frac{1}{2}$"})])
    assert [list(score.rewards.values()) for score in found] == [[1, 1, pytest.approx(-0.85)], [0, 0, 0]]


def test_none_means_that_a_reward_does_not_apply_and_is_never_a_zero():
    def digits(completions, log_metric, log_extra):
        log_metric("size", len(completions))
        log_extra("text", ["a word"] * len(completions))
        return [int(text) if text.isdigit() else None for text in completions]

    def letters(completions):
        return [-1.0 if text == "a" else None for text in completions]

    found = scores([digits, letters], ["5", "a", "?"])
    assert found == [(5, {"digits": 5, "digits/size": 3}), (-1, {"letters": -1}), (2, {})]
    assert [episode.unscored for episode in scored([digits, letters], ["5", "a", "?"])] == [False, False, True]


def test_a_verl_function_gets_what_verl_passes_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0, **rest):
        assert (data_source, ground_truth, extra_info, rest) == ("gsm8k", "7", {"index": 0}, {})
        return {"score": score, "acc": True, "pred": solution_str} if solution_str == "7" else 0.25

    task = Task(0, "", CHAT.prompt, "7", {"data_source": "gsm8k", "extra_info": {"index": 0}, "score": 9})
    found = scores([compute_score], ["7", "8"], [task])
    assert found == [(1, {"compute_score": 1, "compute_score/acc": 1}), (0.25, {"compute_score": 0.25})]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_that_overruns_is_an_error_and_not_a_zero(written, kind):
    source = f"import re\n{kind} f(completion): return bool(re.match('(a+)+$', completion))"
    [found] = scored(written(source), ["a" * 99 + "!"], timeout_s=0.5, retries=0)
    assert re.search(r"(?s)f did not finish within 0.5 s \(reward.timeout_s\).*line 1.*'aaa", found.error)


def test_math_works_when_the_run_is_not_on_the_main_thread():
    found = []
    notebook = threading.Thread(target=lambda: found.extend(totals(["math"], ["It is 14/2", "It is 8"])))
    notebook.start()
    notebook.join()
    assert found == [1, 0]
