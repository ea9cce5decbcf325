"""Episodes with images have the tokens of the model's own processor, and never share work between two images."""

import asyncio
import dataclasses
import functools
import json
import pickle
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mcp import types

from pitstop.controller.preflight.images import with_images
from pitstop.controller.preflight.prompts import fitting_tasks
from pitstop.errors import InputError
from pitstop.messages import SamplingParams
from pitstop.models.huggingface import inspect_model
from pitstop.rollout.demonstrations import Demonstrations
from pitstop.rollout.environment import Environment
from pitstop.rollout.worker import RolloutWorker, _Requests
from pitstop.tasks.image_file import ImageFile
from pitstop.tasks.mcp.client import _result_of
from pitstop.tasks.session import Reply, ToolCall
from pitstop.tasks.task import Task
from pitstop.tasks.tools import success
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import config_for
from tests.support.episodes import Script, template, turn_of, turns_of
from tests.support.families import FOLDER
from tests.support.pictures import assert_shows, data_url, picture, processed

A, B, C = picture(0), picture(1), picture(2, (70, 200))
FAMILIES = ["qwen3_vl", "qwen3_5", "gemma3", "idefics3"]
_inspected = functools.cache(inspect_model)


def task_of(*parts, answer=None, number=0):
    files = {part: ImageFile(part, f"row {number}: an image") for part in parts if isinstance(part, bytes)}
    prompt = "".join(files[part].mark if part in files else part for part in parts)
    return Task(number, f"row {number}", prompt, answer, {}, images={file.name: file for file in files.values()})


def environment_of(model, data=None, **settings):
    config = config_for("unused", environment=settings, rollout={"max_tokens": 200})
    config = config.model_copy(update={"data": config.data.model_copy(update={"images": True} | (data or {}))})
    return Environment(config, model)


class Seeing(Script):
    """Also checks that the images of each request lie on its placeholders."""

    async def __call__(self, context, max_tokens, stop, images):
        assert_shows(self.model, context, images, [image.data for image in images])
        self.images = images
        return await super().__call__(context, max_tokens, stop, images)


def played(model, task, replies, **settings):
    script, environment = Seeing(model, replies), environment_of(model, **settings)
    try:
        episode = asyncio.run(environment.play(task, script))
    finally:
        environment.close()
    assert list(turns_of(episode.segments)) == list(map(turn_of, script.asked, script.samples))
    assert episode.segments[-1].images == list(script.images)
    return episode, script


@pytest.fixture
def model(model_folder):
    return _inspected(model_folder("qwen3_vl"))


async def show_more(task, session):
    await session.reply()
    session.add("user", ["And", {"type": "image_url", "image_url": {"url": data_url(C)}}, {"image": B}])
    await session.reply()
    session.add("user", task.prompt)
    await session.reply()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_turn_has_the_processors_tokens(model_folder, family):
    model = _inspected(model_folder(family))
    episode, script = played(model, task_of("Is", A, "red?"), ["a", "b", "c"], function=f"{__name__}:show_more")
    turns = [("user", ["Is", A, "red?"]), ("assistant", ["a"]), ("user", ["And", C, B]), ("assistant", ["b"])]
    turns += turns[:1]
    assert script.asked == [processed(model, turns[:end]) for end in (1, 3, 5)]
    [segment] = episode.segments
    assert_shows(model, segment.tokens, segment.images, [A, C, B, A])
    assert {file.read() for file in episode.images.values()} == {A, B, C}


@pytest.mark.parametrize(
    ("family", "published"),
    [("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_nothink"), ("gemma3", "gemma3"), ("idefics3", "smolvlm")],
)
def test_the_published_templates_place_images_as_they_do_for_the_processor(model_folder, family, published):
    model = inspect_model(model_folder(family))
    model.tokenizer.chat_template = (FOLDER / f"{published}.jinja").read_text()
    ends = ["<|im_end|>", "<end_of_turn>", "<end_of_utterance>"]
    model.tokenizer.add_tokens([*ends, "<|im_start|>", "<start_of_turn>", "<think>", "</think>"], special_tokens=True)
    environment = environment_of(model, {"system": "Look."}, function=f"{__name__}:show_more")
    reply = model.tokenizer.encode(next(f"a{end}" for end in ends if end in model.tokenizer.chat_template))
    episode = asyncio.run(environment.play(task_of(A, "Is it red?"), script := Seeing(model, [reply] * 3)))
    turns = [("system", ["Look."]), ("user", [A, "Is it red?"]), ("assistant", ["a"]), ("user", ["And", C, B])]
    for asked, end in zip(script.asked, (2, 4), strict=False):
        ours, theirs = map(model.tokenizer.decode, (asked, processed(model, turns[:end])))
        assert ours == theirs.replace("Assistant: a", "Assistant:a")  # the model wrote no space
    assert_shows(model, episode.segments[-1].tokens, episode.segments[-1].images, [A, C, B, A])


def test_an_image_in_tiles_is_one_image(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("idefics3"), tmp_path / "model")
    settings = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"do_image_splitting": True, "size": {"longest_edge": 168}}))
    model, task = inspect_model(str(folder)), task_of(A, "x", C)
    environment = environment_of(model)
    prompt = environment.renderer.render(task)
    assert prompt.tokens.tolist() == processed(model, [("user", [A, "x", C])])
    assert_shows(model, prompt.tokens, prompt.images, [A, C])
    assert len(environment.renderer.render(environment.renderer.images.unread(task)).tokens) == len(prompt.tokens)


@pytest.mark.parametrize("forgets", [False, True])
def test_a_sampled_placeholder_is_no_image_even_where_the_template_rewrites_history(model_folder, forgets):
    model = inspect_model(model_folder("qwen3_vl"))
    if forgets:
        kept = "{{ m.content.split('?')[0] if m.role == 'assistant' else m.content }}"
        model.tokenizer.chat_template = model.tokenizer.chat_template.replace("{{ m.content }}", kept)
    stray = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>?<|image_pad|>"
    episode, _ = played(model, task_of(A, "x"), [stray, stray, "c"], function=f"{__name__}:show_more")
    last = episode.segments[-1]
    assert len(episode.segments) == (3 if forgets else 1)
    assert_shows(model, last.tokens, last.images, [A, C, B, A])
    assert [model.tokenizer.decode(last.tokens[image.start - 2]) for image in last.images] == [
        ":",
        "d",
        "<|vision_end|>",
        ":",
    ]


def zoom() -> list:
    return [{"type": "text", "text": "long " * 50}, {"type": "image", "image": ImageFile(B, "").open()}]


class Screen:
    def reset(self):
        return [{"type": "image", "image": C}]

    def look(self) -> object:
        return ImageFile(B, "")


async def use_both(task, session):
    await session.reply()
    await session.call_tools(Reply("", tool_calls=[ToolCall("zoom"), ToolCall("look")]))
    await session.reply()


def test_tools_and_their_reset_may_show_images(model_folder):
    model = inspect_model(model_folder("qwen3_vl"))
    parts = "{% for p in m.content %}{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    model.tokenizer.chat_template = template(
        "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    settings = {"function": f"{__name__}:use_both", "tools": [f"{__name__}:zoom", f"{__name__}:Screen"]}
    episode, _ = played(model, task_of("x"), ["a", "b"], **settings, max_tool_tokens=20)
    [segment] = episode.segments
    observed, zoomed, looked = segment.images
    assert (observed.data, looked.data) == (C, B) and ImageFile(zoomed.data, "").open() == ImageFile(B, "").open()
    assert episode.messages[1]["content"].endswith("[cut]")


def test_a_tools_image_is_never_written_as_json():
    for kind in (list, tuple):
        result = success(kind([ImageFile(A, "").open(), "Zoomed."]))
        assert [f"{file.mark}Zoomed." for file in result.images.values()] == [result.text]
    assert success(["a", "b"]).text == '["a", "b"]'
    with pytest.raises(TypeError, match="an image that the model would not see"):
        success({"screen": ImageFile(A, "").open()})


def test_an_mcp_servers_image_is_passed_on_in_a_run_with_images():
    image = types.ImageContent(type="image", data=data_url(A).partition(",")[2], mime_type="image/png")
    result = _result_of(types.CallToolResult(content=[image]), "look", with_images=True)
    assert [(file.mark, file.read()) for file in result.images.values()] == [(result.text, A)]


def test_an_image_that_the_model_would_not_see_is_refused(model, model_folder):
    with pytest.raises(InputError, match=r"row 0 has an image, .* set data\.images = true"):
        played(model, task_of("x"), ["a"], data={"images": False}, function=f"{__name__}:show_more")
    with pytest.raises(InputError, match=r"row 0 has an image, but the model .* takes text only"):
        with_images(config_for("unused"), _inspected(model_folder("llama")), [task_of("x"), task_of(A)])
    with pytest.raises(InputError, match=r"row 0: .* also spells <\|image_pad\|>"):
        environment_of(model).prompt(task_of(A, "<|image_pad|>"))
    with pytest.raises(InputError, match="row 0: an image has 900 x 2 pixels, which the model's processor refuses"):
        environment_of(model).prompt(task_of(picture(0, (900, 2))))
    with pytest.raises(InputError, match=r"row 0: .* 257 images, and the limit is 256"):
        environment_of(model).prompt(task_of(*[A] * 257))
    blind = inspect_model(model.name)
    blind.tokenizer.chat_template = blind.tokenizer.chat_template.replace("<|image_pad|>", "")
    with pytest.raises(InputError, match=r"row 0: .* 0 times for 1 images"):
        environment_of(blind).prompt(task_of(A, "x"))


@pytest.mark.parametrize(("teacher", "problem"), [("llama", "takes text only"), ("gemma3", "other tokens")])
def test_a_teacher_must_read_images_as_the_model_does(model, model_folder, teacher, problem):
    config = config_for("unused", teacher={"model": model_folder(teacher)})
    with pytest.raises(InputError, match=f"the teacher .* {problem}"):
        with_images(config, model, [task_of(A)])


@pytest.mark.parametrize("max_pixels", [None, 10_000])
def test_prompts_are_measured_with_their_images_and_without_reading_them(model, monkeypatch, max_pixels):
    sizes = np.random.default_rng(0).integers(1, 200, (12, 2)).tolist()
    tasks = [task_of(picture(0, size), "x", number=number) for number, size in enumerate(sizes)]
    environment = environment_of(model, {"max_image_pixels": max_pixels})
    lengths = [len(environment.prompt(task)) for task in tasks]
    config = config_for("unused", rollout={"max_tokens": 8})
    config = config.model_copy(
        update={"data": config.data.model_copy(update={"max_prompt_tokens": (cap := sorted(lengths)[5])})}
    )
    monkeypatch.setattr(ImageFile, "for_model", None)
    kept, _, longest = fitting_tasks(tasks, config, environment, model, model.context)
    assert kept == [task for task, length in zip(tasks, lengths, strict=True) if length <= cap] != tasks
    assert longest == cap


def test_scaling_an_image_down_saves_tokens(model):
    task = task_of(picture(0, (256, 128)))
    for max_pixels, tokens in ((None, 32), (128 * 64, 8)):
        [image] = environment_of(model, {"max_image_pixels": max_pixels}).renderer.render(task).images
        assert image.stop - image.start == tokens


def test_a_demonstration_has_the_processors_tokens(model):
    later, reply = task_of(C, "y"), {"role": "assistant", "content": "r"}
    single = task_of(A, "x", answer=[reply])
    turns = [reply, {"role": "user", "content": later.prompt}, reply]
    longer = dataclasses.replace(single, answer=turns, images=single.images | later.images)
    expected = [("user", [A, "x"]), ("assistant", ["r"]), ("user", [C, "y"]), ("assistant", ["r"])]
    for task, end, files in ((single, 2, [A]), (longer, 4, [A, C])):
        [segment] = Demonstrations(config_for("unused"), model).episode(task).segments
        assert segment.tokens.tolist() == processed(model, expected[:end], ask=False)
        assert_shows(model, segment.tokens, segment.images, files)


def test_only_samples_of_one_image_share_a_request_and_a_group_sends_its_image_once(model):
    first, other = (environment_of(model).renderer.render(task_of(data, "x")) for data in (A, B))
    assert np.array_equal(first.tokens, other.tokens)
    sent, sample = [], Sample.of([5], [0.0], [0])

    async def ask(*given):
        sent.append(request := given[-1])
        return [sample] * len(request.seeds) if len(given) == 1 else [np.zeros(1)] * len(request.continuations)

    async def scenario():
        async with _Requests(ask, SamplingParams(4), True) as requests:
            await asyncio.gather(*(requests.sample(random.Random(), p.tokens, 4, (), p.images) for p in prompts))
        await RolloutWorker.teach(SimpleNamespace(_ask=ask), 0, [[segment] for segment in segments])

    prompts = [first, other, first]
    segments = [Trajectory.of(prompt.tokens, sample, prompt.images) for prompt in prompts]
    asyncio.run(scenario())
    assert [request.images[0].data for request in sent] == [A, B, A, B] and len(sent[0].seeds) == 2
    assert len(pickle.dumps([segments[0], segments[2]])) < 1.2 * len(A)


def test_the_processors_own_template_is_used_where_the_tokenizers_knows_no_images(model, tmp_path):
    folder = Path(shutil.copytree(model.name, tmp_path / "model"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": model.tokenizer.chat_template}))
    (folder / "chat_template.jinja").write_text(template())
    assert inspect_model(str(folder)).tokenizer.chat_template == model.tokenizer.chat_template
