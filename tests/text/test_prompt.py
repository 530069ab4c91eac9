import codecs
import json

import pytest
from support import peers

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.sources import open_model
from qdiff.text.prompt import build_prompt, read_messages, read_text
from qdiff.text.tokenizer import Tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
HELLO = {"role": "user", "content": "Hello"}
TEXT = "Größe 世界 🦙\nsecond line\n\n"


def build(template=TURNS, adds_bos=True, **options):
    source = open_model(peers.llama_cpp_source() / "models" / "ggml-vocab-llama-spm.gguf")
    metadata = {**source.metadata, "tokenizer.ggml.add_bos_token": adds_bos}
    file = ModelFile(metadata | ({"tokenizer.chat_template": template} if template else {}), {})
    tokenizer = Tokenizer(file)
    prompt = build_prompt(file, tokenizer, **options)
    assert list(prompt.ids) == tokenizer.encode(prompt.text)
    return prompt


def test_the_system_prompt_the_messages_and_the_text_come_in_that_order():
    parts = {"role": "assistant", "content": [{"type": "text", "text": t} for t in ("H", "i")]}
    prompt = build(system="Be brief", messages=[HELLO, parts], text="Why?")
    assert prompt.text == "<s>[system:Be brief][user:Hello][assistant:Hi][user:Why?]"
    assert prompt.templated


@pytest.mark.parametrize(
    ("template", "adds_bos", "bos", "expected"),
    [
        ("x", True, None, "<s>x"),
        ("x", False, None, "x"),
        ("x", False, True, "<s>x"),
        ("x", True, False, "x"),
        ("{{ bos_token }}x", True, None, "<s>x"),
        ("{{ bos_token }}x", True, True, "<s>x"),
        ("{{ bos_token }}x", False, None, "<s>x"),
        ("{{ bos_token }}x", False, False, "x"),
        ("<s>{{ bos_token }}x<s>", True, None, "<s>x<s>"),
        ("<s>x", True, False, "x"),
        ("<s>x", False, False, "<s>x"),  # As in SmolLM, whose BOS is what starts every turn.
    ],
)
def test_bos_comes_at_most_once_and_as_asked(template, adds_bos, bos, expected):
    assert build(template, adds_bos, text="unused", bos=bos).text == expected


@pytest.mark.parametrize("options", [{"raw": True}, {"template": None}])
@pytest.mark.parametrize("text", ["Hello", "<s>Hello"])
def test_raw_text_and_a_base_model_get_only_bos(options, text):
    prompt = build(text=text, **options)
    assert (prompt.ids, prompt.templated) == ((1, 15043), False)


def test_a_template_gets_the_special_tokens_and_the_callers_variables():
    prompt = build("{{ mood }}{{ eos_token }}", text="unused", variables={"mood": "calm"})
    assert prompt.text == "<s>calm</s>"


def test_a_template_can_be_given_in_place_of_the_files():
    file = open_model(peers.llama_cpp_source() / "models" / "ggml-vocab-llama-spm.gguf")
    assert build_prompt(file, Tokenizer(file), text="a", template=TURNS).text == "<s>[user:a]"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "empty"),
        ({"text": "", "system": "x"}, "empty"),
        ({"text": "x", "template": "{# nothing #}", "bos": False}, "no tokens"),
        ({"text": "x", "system": "y", "raw": True}, "raw prompt has no place"),
        ({"messages": [HELLO], "template": None}, "no chat template"),
        ({"messages": [{"role": "system", "content": "x"}], "system": "y"}, "only one"),
        ({"messages": [HELLO, {"role": "user"}]}, "message 2"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "message 1"),
        ({"messages": "Hello"}, "no list of messages"),
        ({"text": "caf\udce9"}, "not valid Unicode"),
        ({"text": "x", "variables": {"path": object()}}, "JSON's types"),
    ],
)
def test_a_prompt_that_makes_no_sense_is_named(options, cause):
    with pytest.raises(QdiffError, match=cause):
        build(**options)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_read_the_same_however_they_were_saved(mark, encoding, ending, tmp_path):
    path = tmp_path / "мой 文件.txt"
    path.write_bytes(mark + TEXT.replace("\n", ending).encode(encoding))
    assert (read_text(path), read_text(path, whole=True)) == (TEXT[:-1], TEXT)

    messages = [{"role": "user", "content": TEXT}]
    written = json.dumps(messages, indent=1, ensure_ascii=False)
    path.write_bytes(mark + written.replace("\n", ending).encode(encoding))
    assert read_messages(path) == messages


def test_messages_can_be_a_request_to_a_chat_api(tmp_path):
    (tmp_path / "request.json").write_text(json.dumps({"model": "m", "messages": [HELLO]}))
    assert read_messages(tmp_path / "request.json") == [HELLO]


@pytest.mark.parametrize(
    ("read", "data", "cause"),
    [
        (read_text, None, "No such file"),
        (read_text, "café au lait".encode("cp1252"), "not UTF-8 text at byte 4"),
        (read_messages, b'[\n{"role": }]', "not JSON.*line 2"),
        (read_messages, b"[" * 100_000, "not JSON"),
        (read_messages, b"[]", "no list of messages"),
        (read_messages, b'{"prompt": "x"}', "no list of messages"),
        (read_messages, b'[{"from": "human", "value": "x"}]', "message 1 .* needs a role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named(read, data, cause, tmp_path):
    path = tmp_path / "prompt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(QdiffError, match=cause):
        read(path)
