"""Images come from the layouts of verl, TRL and OpenAI, stay on disk, and look as they do in a viewer."""

import csv
import gc
import io
import json
import os
import pickle
import struct
import tracemalloc
import zlib

import datasets
import numpy as np
import PIL.Image
import pytest

from pitstop.cli.data import listing
from pitstop.config.schema import DataConfig
from pitstop.controller.preflight.images import images_line
from pitstop.errors import InputError
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.image_file import MAX_BYTES, ImageFile
from pitstop.tasks.task import messages_of
from tests.support.cluster import config_for
from tests.support.pictures import data_url, encoded, picture

A, B = picture(0), picture(1, (40, 50), "JPEG")
PART = {"type": "image"}


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(A)
    (tmp_path / "b.jpg").write_bytes(B)

    def read(*rows, kind="jsonl", supervised=False, **config):
        path = tmp_path / f"tasks.{kind}"
        if kind == "parquet":
            datasets.Dataset.from_list(list(rows)).to_parquet(path)
        elif kind == "csv":
            cells = [[each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows]
            with path.open("w") as file:
                csv.writer(file).writerows([rows[0], *cells])
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_tasks(path, DataConfig(train="unused", **config), supervised=supervised)

    return read


def shown(task):
    """Returns the user's text, with [A] and [B] for the images that it has."""
    text = messages_of(task, None)[-1]["content"]
    for file in task.images.values():
        text = text.replace(file.mark, {A: "[A]", B: "[B]"}[file.read()])
    return text


LAYOUTS = {
    "verl's dicts": ("parquet", {"prompt": said("x<image> y<image>"), "images": [{"bytes": A}, {"bytes": B}]}),
    "bytes": ("parquet", {"prompt": said("x<image> y<image>"), "images": [A, B]}),
    "paths": ("jsonl", {"prompt": "x<image> y<image>", "Images": ["in/a.png", {"image": "file://b.jpg"}]}),
    "a list in CSV": ("csv", {"question": "x<image> y<image>", "image_paths": ["in/a.png", "b.jpg"]}),
    "TRL's parts": ("parquet", {"prompt": user("x", PART, " y", PART), "images": [{"bytes": A}, {"bytes": B}]}),
    "parts with paths": ("csv", {"prompt": user("x", PART | {"image": "in/a.png"}, " y", PART | {"path": "b.jpg"})}),
    "OpenAI's parts": (
        "jsonl",
        {"messages": user("x", {"type": "image_url", "image_url": {"url": data_url(A)}}, " y", {"image": "b.jpg"})},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_go_where_the_prompt_asks_for_them(read, layout):
    kind, row = LAYOUTS[layout]
    [task] = read(row, kind=kind)
    assert shown(task) == "x[A] y[B]"
    assert len(pickle.dumps(task)) < 1500 < len(A), "the task holds an image's bytes"
    listed = json.loads(next(listing([task], None)))
    assert [(each["width"], each["bytes"]) for each in listed["images"].values()] == [(96, len(A)), (40, len(B))]
    assert listed["columns"] == {}


def test_images_without_a_place_come_before_the_question_and_rows_without_any_are_text(read):
    rows = [{"prompt": said("x"), "image": "in/a.png"}, {"prompt": "x", "image": None}]
    rows += [{"prompt": [said("x")[0] | {"images": ["b.jpg"]}]}]
    assert list(map(shown, read(*rows))) == ["[A]x", "x", "[B]x"]
    assert shown(read({"prompt": "What is SVG's <image>?"})[0]) == "What is SVG's <image>?"


def test_a_message_with_images_may_have_sharegpts_keys_and_roles(read):
    assert shown(read({"prompt": [{"from": "human", "value": "x", "images": ["b.jpg"]}]})[0]) == "[B]x"
    with pytest.raises(InputError, match="message of the assistant's"):
        read({"prompt": [{"role": "gpt", "content": "r", "images": ["b.jpg"]}, *said("x")]})


def test_a_template_may_place_an_image_and_a_files_name_is_not_taken_for_a_containers(read, tmp_path):
    (tmp_path / "12:30.png").write_bytes(A)
    [task] = read({"question": "x", "image": "12:30.png"}, prompt_template="{question} {image}")
    assert shown(task) == "x [A]"


def test_one_of_several_columns_is_chosen_and_a_reward_can_open_its_images(read):
    row = {"prompt": "x", "image": "in/a.png", "decoded_image": "b.jpg"}
    with pytest.raises(InputError, match=r"set data\.image_column"):
        read(row)
    [task] = read(row, image_column="decoded_image")
    assert shown(task) == "[B]x" and task.columns["decoded_image"].open().size == (40, 50)
    with pytest.raises(InputError, match="has no column 'figure'"):
        read(row, image_column="figure")


def test_a_demonstration_may_show_an_image_after_its_first_reply(read):
    reply = [{"role": "assistant", "content": "r"}]
    row = {"messages": said("x<image>") + reply + said("<image>y") + reply, "images": ["in/a.png", "b.jpg"]}
    [task] = read(row, supervised=True)
    assert shown(task) == "x[A]" and task.answer[1]["content"] == ImageFile(B, "").mark + "y"


@pytest.mark.parametrize("place", ["<image>", PART])
def test_a_place_for_an_image_in_a_column_of_replies_is_refused(read, place):
    reply = [{"role": "assistant", "content": "r"}]
    row = {"prompt": said("x"), "completion": reply, "images": ["in/a.png"]}
    assert shown(read(row, supervised=True)[0]) == "[A]x"
    with pytest.raises(InputError, match="'completion' has a place for an image"):
        read(row | {"completion": reply + user(place, "y") + reply}, supervised=True)


def test_the_plan_says_that_an_images_own_limits_of_size_are_ignored(read):
    config = config_for("unused").model_copy(update={"data": DataConfig(train="unused", images=True)})
    rows = [{"prompt": "x", "images": [{"bytes": A, "max_pixels": most}]} for most in (4096, None)]
    tasks = read(*rows, kind="parquet")
    assert "their max_pixels in the data will be ignored" in images_line(config, tasks)
    assert "ignored" not in images_line(config, tasks[1:])


def claiming(width, height):
    """Returns a small PNG whose header says that it has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("row", "content", "problem"),
    [
        ({"image": "gone.png"}, b"", r"gone\.png\) cannot be read: No such file"),
        ({"image": "in"}, b"", "is not a file"),
        ({"image": "https://example.com/a.png"}, b"", "nothing is fetched"),
        ({"image": "data:image/png;base64,A"}, b"", "valid base64"),
        ({"image": "bad"}, b"<svg/>", "is not an image in one of the formats"),
        ({"image": "bad"}, A[:-100], "is damaged"),
        ({"image": "bad"}, B[:-100], "is damaged"),
        ({"image": "bad"}, claiming(9000, 9000), "9,000 x 9,000 pixels, and the limit is 64,000,000"),
        ({"image": "bad"}, claiming(10**5, 10**5), "far too many pixels"),
        ({"image": "large"}, b"", f"and the limit is {MAX_BYTES:,}"),
        ({"prompt": "<image><image>", "image": "b.jpg"}, b"", "images is 1, but .* is 2"),
        ({"prompt": "<image>", "image": ["b.jpg", "b.jpg"]}, b"", "images is 2, but .* is 1"),
        ({"prompt": "<image>"}, b"", "images is 0, but .* is 1"),
        ({"prompt": user(PART, "x")}, b"", "images is 0, but .* is 1"),
        ({"prompt": [{"role": "assistant", "content": [PART]}, *said("x")]}, b"", "message of the assistant's"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(read, tmp_path, row, content, problem):
    (tmp_path / "bad").write_bytes(content)
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 1 << 32)
    with pytest.raises(InputError, match=f"line 2.*{problem}"):
        read({"prompt": "x", "image": "b.jpg"}, {"prompt": "x"} | row)


def test_another_image_makes_another_prompt_and_one_that_changes_later_is_refused(read, tmp_path):
    [before] = read({"prompt": "x", "image": "b.jpg"})
    (tmp_path / "b.jpg").write_bytes(picture(2, (40, 50), "JPEG"))
    [after] = read({"prompt": "x", "image": "b.jpg"})
    assert before.prompt != after.prompt  # by which a run that resumes knows its tasks
    with pytest.raises(InputError, match="has changed since"):
        before.columns["image"].read()


def test_reading_a_file_never_holds_all_its_images(tmp_path):
    rows = [{"prompt": "x", "image": A + bytes(str(number), "ascii")} for number in range(1000)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "tasks.parquet")
    gc.collect()
    tracemalloc.start()
    try:
        tasks = read_tasks(f"{tmp_path}/tasks.parquet[100:]", DataConfig(train="unused"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(rows) * len(A) / 2
    assert [task.columns["image"].read() for task in tasks] == [row["image"] for row in rows[100:]]


def for_model(data, max_pixels=None):
    """Decodes what an engine gets, as plainly as one might."""
    image, size = ImageFile(data, "it").for_model(max_pixels)
    opened = PIL.Image.open(io.BytesIO(image.data))
    assert (opened.mode, opened.size, dict(opened.getexif())) == ("RGB", size, {})
    return np.asarray(opened).astype(int)


def _clear_palette():
    image = PIL.Image.new("P", (8, 8), 1)
    image.putpalette([9, 9, 9, 200, 0, 0])
    return encoded(image, transparency=1)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(PIL.Image.new("L", (8, 8), 100)), (100, 100, 100)),
        (encoded(PIL.Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (encoded(PIL.Image.new("1", (8, 8), 1), "BMP"), (255, 255, 255)),
        (encoded(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(PIL.Image.new("RGB", (8, 8), (0, 0, 255)), "GIF"), (0, 0, 255)),
        (encoded(PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 128)), "WEBP", lossless=True), (127, 127, 127)),
        (encoded(PIL.Image.new("RGB", (8, 8)), transparency=(0, 0, 0)), (255, 255, 255)),
        (_clear_palette(), (255, 255, 255)),
    ],
    ids=lambda _: "",
)
def test_any_kind_of_file_has_the_colours_that_a_viewer_shows(data, colour):
    assert abs(for_model(data) - colour).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_photograph_is_turned_upright_and_scaled_down(format):
    lying, exif = PIL.Image.new("RGB", (64, 32)), PIL.Image.Exif()
    lying.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6  # its left is the top
    pixels = for_model(encoded(lying, format, exif=exif), max_pixels=512)
    assert pixels.shape == (32, 16, 3) and pixels[:12].min() > 240 and pixels[20:].max() < 15


def test_a_plain_file_is_passed_on_as_it_is():
    assert [ImageFile(data, "it").for_model(96 * 64)[0].data for data in (A, B)] == [A, B]
