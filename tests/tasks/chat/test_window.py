"""A long conversation gets the tokens of a full rendering, though only a window of it is rendered."""

import dataclasses
import random
import re

import pytest

from pitstop.errors import InputError
from pitstop.tasks.chat import Renderer, reply_message, result_message
from pitstop.tasks.chat.template import ChatTemplate
from pitstop.tasks.chat.window import Window
from pitstop.trajectory import Sample
from tests.support.episodes import TASK, template
from tests.support.families import FAMILIES, family, model_of, tokens_of

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}
WORDS = ["one", "two ", " three", "\n", "é", "text", "<end>", "RESET", "<tool_response>4</tool_response>"]
PLAIN = dict.fromkeys(["thinks", "calls", "cut", "user", "system", "silent", "odd"], 0)
MOSTLY_USERS = PLAIN | {"calls": 0.2, "odd": 0.2}
MOSTLY_CALLS = PLAIN | {"calls": 0.9, "odd": 0.2, "system": 0.05}
FINAL = "<|channel|>final<|message|>"  # gpt-oss's
LATER = "messages[loop.index:]"
LATER_USERS = f"({LATER} | selectattr('role', 'eq', 'user') | list)"
LATER_RESULTS = f"({LATER} | selectattr('role', 'eq', 'tool') | list)"


def stateful(content):
    return "{% set ns = namespace(n=0, on=false) %}" + template(content + "{{ m.content }}")


ODD_TEMPLATES = {
    "numbers its messages": template("{{ loop.index }}. {{ m.content }}"),
    "numbers its results": stateful("{% if m.role == 'tool' %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{% endif %}"),
    "tells a user the count of results": stateful(
        "{% if m.role == 'tool' %}{% set ns.n = ns.n + 1 %}{% elif m.role == 'user' %}{{ ns.n }}{% endif %}"
    ),
    "counts down": template("{{ loop.revindex }}. {{ m.content }}"),
    "numbers only the open turn": template(opening="{{ messages | length }}"),
    "changes late": template("{% if loop.index > 29 %}Hurry. {% endif %}{{ m.content }}"),
    "changes by its argument": template("{% if loop.index > patience %}Hurry. {% endif %}{{ m.content }}"),
    "changes late in a macro": "{% macro hurry(n) %}{{ '!' if n > 29 }}{% endmacro %}"
    + stateful("{{ hurry(loop.index) }}"),
    "reminds now and then": template("{% if loop.index % 23 == 0 %}Mind. {% endif %}{{ m.content }}"),
    "cycles": template("{{ loop.cycle('a', 'a', 'a', 'a', 'a', 'b') }}{{ m.content }}"),
    "toggles": stateful("{% if m.role == 'user' %}{% set ns.on = not ns.on %}{% endif %}{{ ns.on }}"),
    "remembers a word": stateful("{% if 'RESET' in m.content %}{% set ns.on = true %}{% endif %}{{ ns.on }}"),
    "marks the first result": stateful("{% if m.role == 'tool' and not ns.on %}{% set ns.on = true %}!{% endif %}"),
    "forgets at a word": template(
        f"{{{{ m.content[-1:] if m.role == 'assistant' and 'RESET' in {LATER} | join(attribute='content') "
        "else m.content }}"
    ),
    "shortens results at a user": template(
        f"{{{{ 'Result: ' if m.role == 'tool' and not {LATER_USERS} }}}}{{{{ m.content }}}}"
    ),
    "marks the last two results": template(
        f"{{{{ 'New: ' if m.role == 'tool' and {LATER_RESULTS} | length <= 1 }}}}{{{{ m.content }}}}"
    ),
    "moves its tools to the last user": template(
        f"{{{{ tools | tojson if m.role == 'user' and not {LATER_USERS} }}}}{{{{ m.content }}}}"
    ),
    "gathers system messages": "{{ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }}"
    + template("{{ m.content if m.role != 'system' }}"),
}


class Talk:
    """Makes up the turns of one conversation. Each seed has habits of its own, so that some events are rare."""

    def __init__(self, model, seed, **habits):
        self.model, self.draws = model, random.Random(seed)
        self.habits = {name: self.draws.choice([0, 0.05, 0.5, 1]) for name in PLAIN}
        self.habits |= {name: self.habits[name] / 8 for name in ("cut", "system", "silent")} | habits
        args = {"patience": 29} if "patience" in model.tokenizer.chat_template else {}
        try:
            self.renderer = Renderer(model, tools=[TOOL], template_args=args, multi_turn=True)
            self.call = self._written_call()
        except InputError:  # it takes no tools, or none that Pitstop can read
            self.renderer, self.call = Renderer(model, multi_turn=True), ""

    def _written_call(self):
        forms = [
            '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>',
            "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>",
            '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]',
            '{"name": "add", "parameters": {"a": 1}}',
            "<|tool_call_start|>[add(a=1)]<|tool_call_end|>",
            "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
            "<|tool_call>call:add{a:1}<tool_call|>",
            '<|channel|>commentary to=functions.add<|message|>{"a": 1}',
            ' to=add<|message|><atem:invoke name="add"></atem:invoke>',
        ]
        prompt = dataclasses.replace(self.renderer.render(TASK), begun="")
        parsed = {form: self.renderer.parse(prompt, self._sample(form)).tool_calls for form in forms}
        return next(form for form, calls in parsed.items() if calls and not calls[0].error)

    def _does(self, habit):
        return self.draws.random() < self.habits[habit]

    def _text(self):
        return "".join(self.draws.choices(WORDS if self._does("odd") else WORDS[:3], k=self.draws.randint(1, 2)))

    def _sample(self, text, stopped=True):
        tokens = tokens_of(self.model, text) + (self.renderer.stop_tokens[-1:] if stopped else [])
        return Sample.of(tokens, [0.0] * len(tokens), [0] * len(tokens), stopped)

    def _reply(self, prompt):
        text = self._text().replace("<end>", "")
        if calls := self.call and self._does("calls"):
            text = self.call * (1 if self.call.startswith(("{", "<|channel|>")) else self.draws.randint(1, 3))
        if FINAL in self.model.tokenizer.chat_template:
            thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant" if self._does("thinks") else ""
            text = thought + ("" if calls else FINAL) + text
        elif prompt.begun or self._does("thinks"):
            text = f"{'' if prompt.begun else '<think>'}\nHm.\n</think>\n\n{text}"
        if self._does("cut"):
            return self._sample(text[: self.draws.randint(0, len(text))] + ".", stopped=False)
        return self._sample(text)

    def prompts(self, turns, task=TASK):
        """Yields what the engine gets on each turn, and the error if the template refuses one."""
        history, messages, made = self.renderer.new_history(self.renderer.render(task)), [], 0
        self.history = history
        for _ in range(turns):
            try:
                prompt = self.renderer.bridge(history, messages)
            except InputError as error:
                yield str(error)
                return
            yield prompt.tokens.tolist(), prompt.begun, prompt.continues
            reply = self.renderer.parse(prompt, sample := self._reply(prompt))
            calls = reply.tool_calls
            history.add_reply(prompt, sample, reply_message(reply.raw_content, calls, made))
            messages = [result_message(self._text(), call, number) for number, call in enumerate(calls, made)]
            made += len(calls)
            if self._does("system"):
                messages.append({"role": "system", "content": self._text() + "."})
            if self._does("user") if calls else not self._does("silent"):
                messages.append({"role": "user", "content": self._text() + "."})


def assert_as_if_rendered_whole(model, seed, turns, monkeypatch, task=TASK, **habits):
    talk = Talk(model, seed, **habits)
    state = talk.draws.getstate()
    windowed = list(talk.prompts(turns, task))
    talk.draws.setstate(state)
    followed = talk.history.followed_template()
    with monkeypatch.context() as patch:
        patch.setattr(Window, "addition", lambda *_: None)
        for turn, (got, whole) in enumerate(zip(windowed, talk.prompts(turns, task), strict=True)):
            assert got == whole, f"seed {seed}, turn {turn}, {talk.habits}"
    return followed


@pytest.mark.parametrize("name", [name for name in FAMILIES if not re.search(r"_v\d$", name)])
def test_real_templates_give_the_tokens_of_a_full_rendering(name, monkeypatch, caplog):
    assert assert_as_if_rendered_whole(family(name), name, 18, monkeypatch, system=0)
    assert not caplog.records


@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_templates_that_depend_on_position_or_on_old_turns_do_too(name, monkeypatch, caplog):
    for seed, habits in enumerate([{}, MOSTLY_USERS, MOSTLY_CALLS]):
        assert_as_if_rendered_whole(model_of(ODD_TEMPLATES[name]), seed, 24, monkeypatch, **habits)
    assert not caplog.records


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_user_after_many_calls_drops_all_their_thinking(name, monkeypatch):
    assert_as_if_rendered_whole(family(name), 0, 24, monkeypatch, **MOSTLY_CALLS | {"thinks": 0.5})


@pytest.mark.parametrize(
    "prompt",
    [
        "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n",
        [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "So", "prefix": True}],
    ],
    ids=["already templated", "prefilled"],
)
def test_the_window_keeps_the_start_of_the_first_prompt(prompt, monkeypatch, caplog):
    task = dataclasses.replace(TASK, prompt=prompt)
    assert_as_if_rendered_whole(family("qwen2_5_vl"), 0, 12, monkeypatch, task, **PLAIN)
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "habits"),
    [
        ("qwen3", {"calls": 1, "thinks": 1}),
        ("qwen3_5_think", {"calls": 1}),
        ("llama3_1", {"calls": 1}),
        ("gemma3", {}),
        ("gptoss", {}),
        ("gptoss", {"calls": 1, "thinks": 1}),
        ("gemma4_v5", {"calls": 1}),
    ],
)
def test_the_messages_rendered_for_a_turn_do_not_grow_with_the_conversation(name, habits, monkeypatch):
    talk, rendered, apply = Talk(family(name), 0, **PLAIN | habits), [], ChatTemplate.apply

    def counted(self, messages, *args, **kwargs):
        rendered.append(sum(message["role"] == "assistant" for message in messages))
        return apply(self, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "apply", counted)
    assert [continues for _, _, continues in talk.prompts(60)] == [False] + [True] * 59
    assert sum(rendered) < 5 * 60  # rendering all of it each time takes 30 replies a turn
    assert len(rendered) < 2 * 60  # the text without the newest turn is not rendered anew for each


def test_a_template_that_slips_through_is_found_and_then_rendered_whole(monkeypatch, caplog):
    model = model_of(template("{{ 'Hurry. ' if loop.index > 'a number in disguise' | length }}{{ m.content }}"))
    talk = Talk(model, 0, **PLAIN)
    *_, (tokens, _, _) = talk.prompts(24)
    assert model.tokenizer.decode(tokens).count("Hurry.") == 47 - 20
    assert "depends on turns far back" in caplog.text and not talk.history.followed_template()
    monkeypatch.setattr(Window, "_addition_after", None)
    assert len(list(talk.prompts(24))) == 24 and talk.history.followed_template()
