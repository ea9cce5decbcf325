"""The rule for stop strings, against decoding every prefix of a reply with the tokenizer itself."""

import functools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pitstop.engines.common.stopping import stop_strings_for
from pitstop.stop_strings import Spelling, StopStrings, checked_strings
from tests.support.models import byte_tokenizer

WORDS = [
    "Observation",
    ":",
    ":\n",
    "\n",
    " ",
    "  ",
    "</answer>",
    ">.",
    "a",
    "ab",
    " .",
    "é",
    "→",
    "観察",
    "🙂",
    "<end>",
]


@functools.cache
def tokenizer_of(kind):
    """Trains one whose tokens reach across words. Byte-level ones also begin and end inside characters."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "pieces"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        words, options = WORDS, {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
        words, options = filter(str.isascii, WORDS), {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    words = list(words)
    trainer = trainers.BpeTrainer(vocab_size=340, show_progress=False, **options)
    tokenizer.train_from_iterator([one + two for one in words for two in words], trainer)
    tokenizer.add_special_tokens(["<start>", "<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def assert_the_first_token_that_completes_a_string_is_found(tokenizer, spelling, data):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def decode(tokens):
        return tokenizer.decode(encode("a") + tokens, clean_up_tokenization_spaces=False)[1:]

    texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("".join)
    tokens = [token for text in data.draw(st.lists(texts, min_size=1, max_size=6)) for token in encode(text)]
    whole = decode(tokens)
    assert b"".join(spelling[token] for token in tokens).decode() == whole
    parts = st.tuples(st.integers(0, len(whole) - 1), st.integers(1, 16)).map(lambda at: whole[at[0] : sum(at)])
    strings = data.draw(st.lists(parts | texts, min_size=1, max_size=3))

    lengths = range(1, len(tokens) + 1)
    expected = next((n for n in lengths if any(string in decode(tokens[:n]) for string in strings)), None)
    stop = StopStrings(strings, spelling)
    found = stop.find(tokens)
    assert (found and found.length) == expected and (not found or found.string in decode(tokens[:expected]))
    assert next(filter(None, (stop.find(tokens[:n], n - 1) for n in lengths)), None) == found  # as an engine asks


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(data=st.data())
def test_a_reply_ends_with_the_first_token_that_completes_a_string(kind, data):
    tokenizer = tokenizer_of(kind)
    assert_the_first_token_that_completes_a_string_is_found(tokenizer, Spelling(tokenizer), data)


def test_of_strings_that_one_token_completes_the_one_that_ends_first_is_named():
    tokenizer = tokenizer_of("bytes")
    tokens = tokenizer.encode("Observation")
    assert StopStrings(["Observation", "serv"], Spelling(tokenizer)).find(tokens) == ("serv", 1)


def test_a_token_that_the_tokenizer_lacks_completes_nothing():
    tokenizer = byte_tokenizer()
    a, b = tokenizer.encode("ab")
    assert StopStrings(["ab"], Spelling(tokenizer)).find([a, 9999, b, a, b]) == ("ab", 5)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("text", ["\n", "a", " ", "Observation", "<end>"])
def test_a_token_is_found_by_its_text(kind, text):
    spelling = Spelling(tokenizer_of(kind))
    assert spelling[spelling.token_of(text)] == text.encode()


def test_a_tokens_name_is_not_its_text():
    assert "é" in byte_tokenizer().get_vocab() and Spelling(byte_tokenizer()).token_of("é") is None


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        (["a", ""], "an empty string"),
        (["a"] * 33, "33 strings, and may have 32"),
        ("a" * 257, "257 characters"),
        ("\ud800", "not valid Unicode"),
        ([1], "a string or a list of strings"),
        (7, "a string or a list of strings"),
    ],
)
def test_bad_strings_are_refused_and_do_not_end_a_server(strings, message, model_folder, caplog):
    with pytest.raises(ValueError, match=f"stop .*{message}"):
        checked_strings(strings, "stop")
    assert stop_strings_for(strings, model_folder()) is None and message in caplog.text


def test_a_server_loads_a_tokenizer_only_for_stop_strings_and_goes_on_without_one(tmp_path, caplog):
    assert stop_strings_for((), str(tmp_path)) is None and not caplog.text
    assert stop_strings_for(["a"], str(tmp_path)) is None and "will run on past their stop strings" in caplog.text
