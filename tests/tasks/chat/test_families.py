"""A tool episode on each chat template of TRL's that takes tools, and on the forms of families that it lacks.

The template is the oracle: it writes each scripted reply, and each context that the engine must then be given.
"""

import dataclasses
import os
import re

import pytest

from pitstop.tasks.chat import Renderer, reply_message, result_message
from pitstop.tasks.chat.demonstrator import Demonstrator
from pitstop.tasks.session import ToolCall
from pitstop.trajectory import Sample
from tests.support.episodes import TASK, template
from tests.support.families import FOLDER, family, model_of, tokens_of

WITH_TOOLS = sorted(path.stem for path in FOLDER.glob("*.jinja") if re.search(r"\btools\b", path.read_text()))
ONE_CALL_A_TURN = ("gptoss", "llama3")
ENDS = re.compile(
    r"<\|(?:im_end|eot_id|eot|return|call|user|observation)\|>|<turn\|>|<\|tool_response>|<\uff5cend.of.sentence\uff5c>|<end>"
)
TYPES = {"code": "string", "days": "integer", "exact": "boolean", "hours": "array"}
PROPERTIES = {name: {"type": kind, "description": "It."} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": list(TYPES)}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}
CALLS = [
    ToolCall("weather", {"code": "75001", "days": 3, "exact": True, "hours": [6, 18]}),
    ToolCall("weather", {"code": "a, b: {c}", "days": -1, "exact": False, "hours": []}),
]
GO, AGAIN = {"role": "user", "content": "Go."}, {"role": "user", "content": "Again."}
ASKED = dataclasses.replace(TASK, tools=(WEATHER,), template_args={"enable_thinking": True})


def deepseek(text):
    return re.sub(r"«(.*?)»", lambda found: "<\uff5c" + found[1].replace(" ", "\u2581") + "\uff5c>", text)


def grouped(start, call, end):
    return f"{{% if loop.first %}}{start}{{% endif %}}{call}{{% if loop.last %}}{end}{{% endif %}}"


NAME, JSON, DSML = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "\uff5cDSML\uff5c"
THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
OTHERS = {
    "mistral_v3": template(call=grouped("[TOOL_CALLS][", "{{ c.function | tojson }}{{ ', ' if not loop.last }}", "]")),
    "mistral_v13": template(
        THINKS.replace("<think>", "[THINK]").replace("</think>", "[/THINK]"), f"[TOOL_CALLS]{NAME}[ARGS]{JSON}"
    ),
    **{
        name: template(
            THINKS,
            deepseek(grouped("«tool calls begin»", f"«tool call begin»{call}«tool call end»", "«tool calls end»")),
        )
        for name, call in [
            ("deepseek_v3", f"function«tool sep»{NAME}\n```json\n{JSON}\n```"),
            ("deepseek_v3_1", f"{NAME}«tool sep»{JSON}"),
        ]
    },
    "deepseek_v3_2": template(
        THINKS,
        grouped(
            f"<{DSML}function_calls>",
            f'<{DSML}invoke name="{NAME}">{{% for key, value in c.function.arguments.items() %}}\n'
            f'<{DSML}parameter name="{{{{ key }}}}" string="{{{{ (value is string) | tojson }}}}">'
            f"{{{{ value if value is string else value | tojson }}}}</{DSML}parameter>{{% endfor %}}</{DSML}invoke>",
            f"</{DSML}function_calls>",
        ),
    ),
}


class Episode:
    """Plays given turns as a session does, and checks each against the template's own rendering."""

    def __init__(self, model, task=ASKED):
        self.model, self.task, self.renderer = model, task, Renderer(model, multi_turn=True)
        self.history = self.renderer.new_history(self.renderer.render(task))
        self.messages, self.unseen, self.sampled, self.made = [GO], [], [], 0

    def rendered(self, *more, ask):
        return self.model.tokenizer.apply_chat_template(
            [*self.messages, *more], [WEATHER], add_generation_prompt=ask, tokenize=False, **self.task.template_args
        )

    def add(self, message):
        self.messages.append(message)
        self.unseen.append(message)

    def sample(self, text):
        """Has the model write this text, and answers its calls. Returns the context, and the parsed reply."""
        prompt, self.unseen = self.renderer.bridge(self.history, self.unseen), []
        tokens = tokens_of(self.model, text)
        assert [token in self.renderer.stop_tokens for token in tokens] == [False] * (len(tokens) - 1) + [True]
        reply = self.renderer.parse(prompt, sample := Sample.of(tokens, [0] * len(tokens), [0] * len(tokens), True))
        self.history.add_reply(prompt, sample, reply_message(reply.raw_content, reply.tool_calls, self.made))
        self.sampled += tokens
        for call in reply.tool_calls:
            self.add(result_message(f"Rain {self.made}", call, self.made))
            self.made += 1
        return self.model.tokenizer.decode(prompt.tokens), reply

    def reply(self, thought, answer="", calls=()):
        asked, place = self.rendered(ask=True), len(self.messages)
        message = reply_message(answer, calls, self.made) | {"reasoning_content": thought, "thinking": thought}
        if calls and self.rendered(message, ask=False).count("75001") == asked.count(
            "75001"
        ):  # as LFM2's first templates
            listed = ", ".join(f"weather({', '.join(f'{k}={v!r}' for k, v in c.arguments.items())})" for c in calls)
            message = reply_message(f"<|tool_call_start|>[{listed}]<|tool_call_end|>")
        follower = result_message("Rain", calls[0], self.made) if calls else AGAIN
        alone, followed = self.rendered(message, ask=False), self.rendered(message, follower, ask=False)
        text = written_after(asked, alone)
        text = text if ENDS.search(text) else text + ENDS.findall(followed)[-1]  # GLM's ends as the next turn starts
        context, reply = self.sample(text[: ENDS.search(text).end()])
        self.messages.insert(place, message)
        assert "".join(context.split()) == "".join(asked.split())
        assert (reply.reasoning, reply.answer.strip()) == (thought if thought in text else "", answer)
        assert repr(reply.tool_calls) == repr(list(calls))  # which tells True from 1
        return message if thought in text else reply_message(message["content"], calls)


def written_after(asked, whole):
    """Returns the last reply. As the template ends a conversation it may rewrite earlier turns, but not their end."""
    start = len(os.path.commonprefix([asked, whole]))  # noqa: RUF071 - these are not paths
    if start < len(asked.rstrip()):
        anchor = asked[asked.rindex("Rain") :]
        anchor = anchor if anchor in whole else anchor[anchor.rindex("<") :]
        start = whole.rindex(anchor) + len(anchor)
    return whole[start:]


def test_the_templates_that_take_tools_are_found():
    assert len(WITH_TOOLS) >= 46


@pytest.mark.parametrize("name", [*WITH_TOOLS, *OTHERS])
def test_a_tool_episode_has_typed_calls_its_sampled_tokens_and_the_templates_contexts(name):
    model = model_of(OTHERS[name]) if name in OTHERS else family(name)
    episode = Episode(model)
    episode.reply("Ask twice.", calls=CALLS[: 1 if name.startswith(ONE_CALL_A_TURN) else 2])
    episode.reply("Once more.", calls=CALLS[:1])
    episode.reply("So it rains.", "It rains.")
    # DiffusionGemma's asks for a reply right after a result, and later puts a new header between the two.
    assert len(episode.history.segments) == (2 if name.startswith("diffusion_gemma") else 1)
    episode.add(AGAIN)
    episode.reply("As before.", "Still.")
    assert [token for segment in episode.history.segments for token in segment.sampled_tokens] == episode.sampled


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma4_v5", "muse_glimmer", "qwen3_5_think"])
def test_a_demonstration_has_the_tokens_of_the_episode(name):
    episode = Episode(family(name))
    episode.reply("Ask.", calls=CALLS[:1])
    episode.reply("So it rains.", "It rains.")
    [given] = Demonstrator(family(name)).segments(dataclasses.replace(ASKED, answer=episode.messages[1:]))
    [played] = episode.history.segments
    assert (given.tokens.tolist(), given.mask.tolist()) == (played.tokens.tolist(), played.mask.tolist())


NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
TO_WEATHER = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"days": 3}<|call|>'
GEMMA_CALL = "<|tool_call>call:weather{days:3}<tool_call|><|tool_response>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "answer"),
    [
        ("gptoss", THOUGHT + TO_WEATHER, "Hm.", ""),
        ("gptoss", TO_WEATHER, "", ""),
        ("gptoss", THOUGHT + TO_WEATHER.replace("commentary", "analysis"), "Hm.", ""),
        ("gptoss", f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{TO_WEATHER}", "Hm.\nWait.", ""),
        ("gptoss", f"{THOUGHT}<|channel|>final<|message|>Wait.{NEXT}{TO_WEATHER}", "Hm.", "Wait."),
        ("gemma4", f"<|channel>thought\nHm.<channel|>Wait.{GEMMA_CALL}", "Hm.", "Wait."),
        ("gemma4_v5", f"Wait.{GEMMA_CALL}", "", "Wait."),
    ],
)
def test_a_reply_that_the_template_would_write_otherwise_goes_on_as_sampled(name, text, reasoning, answer):
    model = model_of((FOLDER / f"{name}.jinja").read_text(), ["<|constrain|>"])
    episode = Episode(model, dataclasses.replace(ASKED, template_args={}))
    asked, reply = episode.sample(text)
    assert (reply.reasoning, reply.answer, reply.tool_calls) == (reasoning, answer, [ToolCall("weather", {"days": 3})])
    context, _ = episode.sample(text)
    after = {
        "gptoss": '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"Rain 0"' + NEXT,
        "gemma4": 'response:weather{value:<|"|>Rain 0<|"|>}<tool_response|>',
    }
    assert context == asked + text + after[name[:6]] and len(episode.history.segments) == 1


def test_gpt_oss_reads_the_thinking_of_a_call_that_it_is_given():
    episode = Episode(family("gptoss"))
    episode.add(reply_message("Wait.", CALLS[:1]) | {"reasoning_content": "Hm."})
    episode.add(result_message("Rain", CALLS[0], 0))
    context, _ = episode.sample("<|channel|>final<|message|>It rains.<|return|>")
    assert f"<|channel|>analysis<|message|>Hm.\nWait.{NEXT} to=functions.weather" in context


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma4_v5", "muse_glimmer"])
def test_the_loop_of_tools_runs_a_call(play, name):
    model = family(name)
    turns = [reply_message("", [ToolCall("add", {"a": 1, "b": 2})])]
    add = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    written = [
        Demonstrator(model).segments(dataclasses.replace(TASK, tools=(add,), answer=[turn]))[0].sampled_tokens.tolist()
        for turn in [*turns, reply_message("It is 3.")]
    ]
    episode, _ = play(written, model=model, turn_tokens=999)
    assert (episode.tool_calls, episode.tool_errors, episode.messages[1]["content"]) == (1, 0, "3")
    assert episode.completion.endswith("It is 3.") and len(episode.segments) == 1
