"""From a task to its tokens, on the real chat templates of many families."""

import dataclasses

import pytest
from tokenizers import processors

from pitstop.controller.preflight import prompts
from pitstop.errors import InputError
from pitstop.rollout.environment import Environment
from pitstop.tasks.chat import Renderer
from pitstop.tasks.chat.template import ChatTemplate
from tests.support.cluster import config_for
from tests.support.episodes import TASK, model_with, template
from tests.support.families import FAMILIES, ONLY_TAKE_PARTS, family, model_of, tokens_of

AGAIN = """
async def play(task, session):
    await session.reply()
    session.add("user", "Again.")
    await session.reply()
"""
WEATHER = {"name": "weather", "description": "Forecasts.", "parameters": {"type": "object", "properties": {}}}
USER = {"role": "user", "content": "Go."}


def task(prompt="Go.", **fields):
    return dataclasses.replace(TASK, prompt=prompt, **fields)


def turn(role, content):
    return {"role": role, "content": content}


def ended(model, *replies):
    return [tokens_of(model, reply) + ChatTemplate(model, None).turns.stop_tokens for reply in replies]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_is_rendered_once_and_a_prefill_is_continued(name):
    model = family(name)
    renderer = Renderer(model)
    history = [turn("user", ' Say "a"\n\nor é. '), turn("assistant", "<think>Hm.</think>a"), USER]
    text = model.tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
    for prompt in (history, text, text.removeprefix("<bos>"), [turn("user", text)]):
        assert renderer.render(task(prompt)).tokens.tolist() == tokens_of(model, text)

    prefilled = [USER, turn("assistant", "It is")]
    continued = model.tokenizer.apply_chat_template(prefilled, continue_final_message=True, tokenize=False)
    assert renderer.text(task(prefilled)) == continued and continued.endswith("It is")
    thinking = renderer.text(task([USER, turn("assistant", "<think>\nHm")])).partition("Go.")[2]
    assert thinking.endswith("<think>\nHm") and thinking.count("think>") == 1


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_6", "llama3_1", "deepseek_r1_distill", "gemma3", "glm4moe"])
def test_an_episode_goes_on_from_a_prompt_that_holds_the_template(play, name):
    model = family(name)
    replies = ended(model, "Hm.</think>one", "two")
    _, expected = play(replies, AGAIN, model, task(system="Be brief."), tools=())
    assert play(replies, AGAIN, model, task(Renderer(model, "Be brief.").text(TASK)), tools=())[1] == expected


DIALOGUE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def test_a_prompt_that_only_quotes_the_templates_marks_is_templated():
    for model, prompt in [
        (model_of(DIALOGUE), "User: Hello\nAssistant: What?\nWas that polite?"),
        (family("deepseekv3"), "Explain <\uff5cUser\uff5c> and <\uff5cAssistant\uff5c> to me."),
    ]:
        text = model.tokenizer.apply_chat_template([turn("user", prompt)], add_generation_prompt=True, tokenize=False)
        assert Renderer(model).text(task(prompt)) == Renderer(model).text(task(text)) == text


def test_an_episode_goes_on_from_a_prefill_which_may_begin_a_call(play):
    prompt = [USER, turn("assistant", '<tool_call>{"name": "add",')]
    _, [text] = play(['"arguments": {"a": 1, "b": 2}}</tool_call>', "3"], task=task(prompt))
    assert text.endswith(
        'Go.<end>\n<start>assistant:<tool_call>{"name": "add","arguments": {"a": 1, "b": 2}}</tool_call><end>\n'
        "<start>tool:3<end>\n<start>assistant:3<end>"
    )


def test_a_prompt_that_only_quotes_the_template_is_a_question():
    quoted = "Explain <|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert Renderer(family("qwen3")).text(task(quoted)).startswith(f"<|im_start|>user\n{quoted}<|im_end|>")


def test_a_model_without_a_template_gets_one_bos():
    model = model_of(None)
    bos = ("<bos>", model.tokenizer.bos_token_id)
    model.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[bos])
    renderer = Renderer(model)
    assert renderer.text(task("<bos>Go.")) == renderer.text(task("Go.")) == "<bos>Go."
    assert renderer.text(task(system="Be brief.")) == "<bos>Be brief.\n\nGo."


CALLED = turn("assistant", "") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
RENDERED = "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        *((name, task(), "leaves out the user message 'Go.'") for name in ONLY_TAKE_PARTS),
        ("qwen3", task([turn("human", "Go.")]), "leaves out the human message"),
        ("gptoss", task([USER, turn("system", "Be brief."), USER]), "leaves out the system message"),
        ("phi3", task([USER, turn("tool", "Go.")]), "leaves out the tool message"),  # the text is there by chance
        ("deepseekv3", task([turn("developer", "User"), USER]), "leaves out the developer message"),
        ("llama3", task([USER, CALLED, turn("tool", "3")]), "leaves out the call to f"),
        ("gemma3", task(tools=(WEATHER,)), "leaves out the tool weather"),
        ("qwen3", task(RENDERED, system="Be brief."), "the system message cannot be added"),
        ("qwen3", task(RENDERED, tools=(WEATHER,)), "the tool weather cannot be added"),
        ("qwen3", task(RENDERED + "3<|im_end|>"), "does not end in an open turn"),
        ("qwen3", task("<|im_start|>user\nGo.<|im_end|>\n"), "does not end in an open turn"),
        ("qwen3", task(template_args={"enable_thinkng": False}), "did you mean enable_thinking"),
    ],
)
def test_a_row_that_the_model_would_not_see_whole_is_refused_by_name(name, given, message):
    with pytest.raises(InputError, match=f"tasks.jsonl, line 1: .*{message}"):
        Renderer(family(name)).render(given)


@pytest.mark.parametrize(
    "content", ["m.content | tojson", "m.content | replace('/no_think', '') | trim", "m.content | replace('\\n', ' ')"]
)
def test_a_template_may_quote_or_respace_text_and_take_its_switches(content):
    renderer = Renderer(model_with(template(f"{{{{ {content} }}}}")))
    assert "brief" in renderer.text(task('Be "brief",\n/no_think please. '))


@pytest.fixture
def fitting(environment, monkeypatch):
    """Of 40 tasks only 4 are sampled, and the one on line 8 is not among them."""
    monkeypatch.setattr(prompts, "SAMPLE", 4)

    def fitting(odd, content="m.content"):
        model = model_with(template(f"{{{{ {content} }}}}"))
        model.config.vocab_size = len(model.tokenizer)
        made = environment(model=model, tools=())
        tasks = [task(f"Question {number}.") for number in range(40)]
        tasks[7] = dataclasses.replace(odd, where="line 8")
        return prompts.fitting_tasks(tasks, config_for("unused"), made, model, model.context), made

    return fitting


@pytest.mark.parametrize(
    ("odd", "content"),
    [
        (task(system="Hi."), "m.content if m.role != 'system'"),
        (task("a</doc>b"), "m.content.split('</doc>')[-1]"),
        (task("A question that is too long."), "m.content[:22]"),
        (task(template_args={"mute": True}), "m.content if not mute"),
    ],
)
def test_a_row_beyond_the_sample_is_checked_too(fitting, odd, content):
    with pytest.raises(InputError, match=r"line 8: .* leaves out"):
        fitting(odd, content)


def test_a_rows_tools_count_towards_its_length_beyond_the_sample(fitting):
    odd = task(tools=(WEATHER | {"name": "w" * 500},))
    (_, line, longest), made = fitting(odd)
    assert longest == len(made.prompt(odd)) > 500 and f"to {longest} tokens" in line


def test_a_rows_tools_and_arguments_reach_every_turn(play):
    model, given = family("qwen3"), task(tools=(WEATHER,), template_args={"enable_thinking": False})
    episode, texts = play(
        ended(model, '<tool_call>{"name": "weather"}</tool_call>', "two"), AGAIN, model, given, tools=()
    )
    assert episode.messages[0]["tool_calls"][0]["function"]["name"] == "weather"
    assert len(texts) == 2 and all("Forecasts." in text for text in texts)
    assert texts[1].endswith("Again.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\ntwo<|im_end|>")
    _, [text] = play(ended(model, "one"), "", model, given, tools=())
    assert "Forecasts." in text and text.endswith("<think>\n\n</think>\n\none<|im_end|>")


def test_a_rows_tools_join_those_of_the_environment(play):
    assert play(["3"], task=task(tools=(WEATHER,)))[1][0].startswith("<start>tools:add,weather<end>")


def test_a_rows_tools_are_refused_if_the_environment_could_not_read_their_calls(environment):
    made = environment(AGAIN, tools=(), model=model_with(template(call="<use>{{ c.function.name }}</use>")))
    with pytest.raises(InputError, match="line 1 has tools, but the model writes tool calls as"):
        made.renderer.render(task(tools=(WEATHER,)))


@pytest.mark.parametrize(("name", "role"), [("gptoss", "system"), ("phi3", "tool")])
def test_an_environment_cannot_send_a_message_that_the_template_leaves_out(play, name, role):
    source = AGAIN.replace('"user", "Again.")\n    await session.reply()', f'"{role}", "Go.")\n')
    source += "    try:\n        await session.reply()\n    except Exception:\n        return 0\n"
    with pytest.raises(InputError, match=f"line 1: .* leaves out the {role} message"):
        play(ended(family(name), "one", "two"), source, family(name), tools=())


PARTS = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]


def test_text_parts_from_an_environment_or_a_tool_are_joined_and_a_video_is_refused(play):
    assert "user:One.\nTwo.<end>" in play(["a", "b"], AGAIN.replace('"Again."', repr(PARTS)))[1][0]
    call = '<tool_call>{"name": "read"}</tool_call>'
    assert "tool:One.\nTwo.<end>" in play([call, "b"], f"async def read(): return {PARTS}", tools=["read"])[1][0]
    with pytest.raises(InputError, match=r"line 1.* a part of the type 'video'"):
        play(["a", "b"], AGAIN.replace('"Again."', '[{"type": "video", "video": "a.mp4"}]'))


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("llama3_1", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("glm4moe", "<|user|>"),
        ("gptoss", "<|return|>"),  # and not <|end|>, which ends the thinking
    ],
)
def test_one_reply_stops_at_the_end_of_a_turn_that_no_config_lists(environment, name, token):
    model = family(name)
    assert set(environment(model=model, tools=()).stop_tokens) == {*model.stop_tokens, *tokens_of(model, token)}


def test_a_token_that_also_ends_the_thinking_does_not_stop_a_reply():
    thought = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|block|>{% endif %}{{ m.content }}"
    model = model_of(template(thought, end="<|block|><|turn|>"))
    assert ChatTemplate(model, None).turns.stop_tokens == tokens_of(model, "<|turn|>")


@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith("lfm2")])
def test_lfm2s_calls_are_run(play, name):
    model = family(name)
    replies = ended(model, "<|tool_call_start|>[add(a=1, b=2)]<|tool_call_end|>", "It is 3.")
    episode, [text] = play(replies, model=model)
    assert (episode.tool_calls, episode.messages[1]["content"]) == (1, "3") and text.count("[add(a=1, b=2)]") == 1


def test_the_configs_arguments_turn_qwen3s_thinking_off_unless_a_row_turns_it_on():
    config = config_for("unused")
    data = config.data.model_copy(update={"template_args": {"enable_thinking": False}})
    renderer = Environment(config.model_copy(update={"data": data}), family("qwen3")).renderer
    assert renderer.text(TASK) == RENDERED + "<think>\n\n</think>\n\n"
    assert renderer.text(task(template_args={"enable_thinking": True})) == RENDERED
