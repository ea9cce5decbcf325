"""Each API takes images as data, never as a path or a URL, and a conversation goes on only with the same images."""

import base64

import anthropic
import openai
import pytest

from pitstop.gateway.branches import Branches
from pitstop.gateway.calls import Call
from pitstop.gateway.replies import Replier
from pitstop.models.huggingface import inspect_model
from pitstop.tasks.chat import Renderer
from pitstop.tasks.chat.images import ImageTokens
from pitstop.tasks.image_file import ImageFile
from pitstop.trajectory import Sample
from tests.gateway.test_served_chat import Engine
from tests.support.families import family
from tests.support.gateway import Gateway, in_a_loop
from tests.support.pictures import assert_shows, data_url, picture, processed

A, B, C = picture(0), picture(1), picture(2)


@pytest.fixture(scope="module")
def model(model_folder):
    return inspect_model(model_folder("qwen3_vl"))


def served(engine):
    gateway = Gateway()
    gateway.handler = engine.chat.handler
    return gateway


def asks(gateway, url, role="user"):
    """Returns a call of each API that shows an image between two texts."""
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    source = source if url.startswith("data:") else {"type": "url", "url": url}

    def said(kind, image):
        return [{"role": role, "content": [{"type": kind, "text": "Is"}, image, {"type": kind, "text": "red?"}]}]

    chat = said("text", {"type": "image_url", "image_url": {"url": url, "detail": "auto"}})
    items = said("input_text", {"type": "input_image", "image_url": url})
    blocks = said("text", {"type": "image", "source": source})
    return [
        lambda: gateway.openai().chat.completions.create(model="any", messages=chat),
        lambda: gateway.openai().responses.create(model="any", input=items),
        lambda: gateway.anthropic().messages.create(model="any", messages=blocks, max_tokens=9),
    ]


@in_a_loop
async def test_each_api_shows_the_model_an_image(model):
    engine = Engine("yes<end>", model)
    async with served(engine) as gateway:
        replies = [await ask() for ask in asks(gateway, data_url(A))]
    expected = processed(model, [("user", ["Is", A, "red?"])])
    assert replies[0].usage.prompt_tokens == len(expected) and len(engine.requests) == 3
    for request in engine.requests:
        assert request.prompt.tolist() == expected
        assert_shows(model, request.prompt, request.images, [A])


@in_a_loop
async def test_no_file_is_read_nothing_is_fetched_and_a_bad_image_is_the_callers_fault(model, tmp_path):
    (file := tmp_path / "a.png").write_bytes(A)
    engine, blind = Engine("yes<end>", model), Engine(model=family("qwen3"))
    async with served(engine) as gateway, served(blind) as text_only:
        refused = [
            (asks(gateway, str(file)), "no path or URL is opened"),
            (asks(gateway, file.as_uri()), "no path or URL is opened"),
            (asks(gateway, f"{gateway.url}/a.png"), "no path or URL is opened"),
            (asks(gateway, data_url(A[:-100])), "is damaged"),
            (asks(gateway, data_url(A), "assistant"), "images from the user or a tool"),
            (asks(text_only, data_url(A)), "the model takes text only"),
        ]
        for calls, problem in refused:
            for ask in calls:
                with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=problem):
                    await ask()
    assert not engine.requests and not blind.requests


@in_a_loop
async def test_a_tools_result_may_be_an_image(model):
    engine, source = Engine("yes<end>", model), {"type": "base64", "data": base64.b64encode(A).decode()}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
    turns = [("user", "Look."), ("assistant", "Yes."), ("user", [result])]
    async with served(engine) as gateway:
        messages = [{"role": role, "content": content} for role, content in turns]
        await gateway.anthropic().messages.create(model="any", messages=messages, max_tokens=9)
    assert_shows(model, engine.requests[0].prompt, engine.requests[0].images, [A])


def test_branches_with_the_same_tokens_and_other_images_stay_apart(model):
    own = ImageFile(A, "the task's")
    branches = Branches(Replier(Renderer(model, multi_turn=True, images=ImageTokens(model, True)), {}, {own.name: own}))
    reply = Sample.of(model.tokenizer.encode("r<end>"), [0.0] * 2, [0] * 2, stopped=True)

    def ask(*shown):
        files = [ImageFile(data, "sent") for data in shown]
        messages = [each for file in files for each in (("user", file.mark), ("assistant", "r"))][:-1]
        sent = {file.name: file for file in files if file != own}  # the task's is known by its mark alone
        turn = branches.turn(Call([{"role": role, "content": text} for role, text in messages], images=sent))
        assert_shows(model, turn.prompt.tokens, turn.prompt.images, shown)
        branches.add(turn, reply, None)

    for shown in ([A], [A, B], [A, C, B], [A, B, C], [B, B]):
        ask(*shown)
    found = [([image.data for image in each.images], len(each.spans)) for each in branches.segments]
    assert found == [([A, B, C], 3), ([A, C, B], 1), ([B, B], 1)]
    assert {file.read() for file in branches.files.values()} == {B, C}
