import asyncio
import functools
import threading

import pytest

from pitstop.errors import RewardError
from pitstop.rollout.scores import Score, scores
from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.reward import load_rewards
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import config_for

TASK = Task(0, "tasks.jsonl, line 1", "What?", "7", {"question": "What?", "level": 3})
CHAT = Task(0, "tasks.jsonl, line 1", [{"role": "user", "content": "What?"}], "7", {"solution": "7"})


def episode(text, reward=None):
    """Each character is a token, sampled by version 4."""
    sample = Sample.of(list(text.encode()), [0.0] * len(text), [4] * len(text), stopped=True)
    messages = [{"role": "assistant", "content": text}]
    rewards = {} if reward is None else {"environment": reward}
    return Episode(TASK, [Trajectory.of([1, 2], sample)], text, messages, stopped=True, rewards=rewards)


def scored(given, texts=("seven",), tasks=(TASK,), **settings):
    """Having checked the rewards, as a run does."""
    rewards = load_rewards(config_for("unused", reward={"functions": []} | settings), given)

    async def score():
        for reward in rewards:
            await reward.check(tasks)
        return await scores(rewards, tasks[0], list(map(episode, texts)))

    return asyncio.run(score())


def totals(*arguments, **settings):
    return [score.total for score in scored(*arguments, **settings)]


@pytest.fixture
def written(tmp_path):
    def written(source):
        (tmp_path / "mine.py").write_text(source)
        return [f"{tmp_path}/mine.py:f"]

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
        ("def f(completion):\n    return int(completion)", r"(?s)f raised ValueError.*line 2: return int.*'seven'"),
        ("async def f(completion):\n    raise SystemExit", r"(?s)f raised SystemExit.*line 2.*a trial call"),
        ("import asyncio\nasync def f(): raise asyncio.CancelledError", "f raised CancelledError"),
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
    found = scored([spec], list(expected), [Task(0, "", "What?", answer, {})])
    assert found == [Score(value, {spec.partition(":")[0]: value}) for value in expected.values()]


def test_weights_count_in_the_total_and_not_in_what_is_logged():
    def times(factor, completion):
        return factor * len(completion)

    given = [lambda: 1, lambda: 2, functools.partial(times, 3)]
    [score] = scored(given, ["7"], functions=["exact"], weights=[1.0, 10.0, 0.0, -0.5])
    assert score == Score(9.5, {"exact": 1, "lambda": 1, "lambda_2": 2, "times": 3})


def test_an_environments_reward_is_added():
    rewards = load_rewards(config_for("unused", reward={"functions": ["exact"], "weights": [2.0]}))
    assert asyncio.run(scores(rewards, TASK, [episode("7", 0.5)])) == [Score(2.5, {"environment": 0.5, "exact": 1})]


def test_closures_need_no_pickling_and_share_their_state_from_call_to_call():
    lock, seen = threading.Lock(), []

    def remembers(completion):
        with lock:
            seen.append(completion)
        return 0

    assert totals([remembers, lambda: len(seen)], ["a", "b"]) == [3, 3]  # with the trial call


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
    assert [list(score.by_name.values()) for score in found] == [[1, 1, pytest.approx(-0.85)], [0, 0, 0]]


def test_none_means_that_a_reward_does_not_apply_and_is_never_a_zero():
    def digits(completions, log_metric, log_extra):
        log_metric("size", len(completions))
        log_extra("text", ["a word"] * len(completions))
        return [int(text) if text.isdigit() else None for text in completions]

    def letters(completions):
        return [-1.0 if text == "a" else None for text in completions]

    found = scored([digits, letters], ["5", "a", "?"])
    assert found == [Score(5, {"digits": 5, "digits/size": 3}), Score(-1, {"letters": -1}), Score(2, {})]


def test_a_verl_function_gets_what_verl_passes_and_may_return_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0, **rest):
        assert (data_source, ground_truth, extra_info, rest) == ("gsm8k", "7", {"index": 0}, {})
        return {"score": score, "acc": True, "pred": solution_str} if solution_str == "7" else 0.25

    task = Task(0, "", CHAT.prompt, "7", {"data_source": "gsm8k", "extra_info": {"index": 0}, "score": 9})
    found = scored([compute_score], ["7", "8"], [task])
    assert found == [Score(1, {"compute_score": 1, "compute_score/acc": 1}), Score(0.25, {"compute_score": 0.25})]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_that_overruns_is_an_error_and_not_a_zero(written, kind):
    source = f"import re\n{kind} f(completion): return bool(re.match('(a+)+$', completion))"
    with pytest.raises(RewardError, match=r"(?s)f did not finish within 0.5 s \(reward.timeout_s\).*line 1.*'aaa"):
        scored(written(source), ["a" * 99 + "!"], timeout_s=0.5)


def test_math_works_when_the_run_is_not_on_the_main_thread():
    found = []
    notebook = threading.Thread(target=lambda: found.extend(totals(["math"], ["It is 14/2", "It is 8"])))
    notebook.start()
    notebook.join()
    assert found == [1, 0]
