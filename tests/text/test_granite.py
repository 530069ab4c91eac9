"""The published Granite's tokenizer and template, as llama.cpp converts them."""

import json

from support import chats, peers
from support.mixed_text import mixed_text

from qdiff.files.hub import download
from qdiff.files.model_file import ModelFile
from qdiff.making.vocabulary import read_vocabulary
from qdiff.text.prompt import build_prompt
from qdiff.text.replies import reply_format
from qdiff.text.tokenizer import Tokenizer

REPO = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_granites_ids_are_those_of_its_tokenizer_json():
    path = download(REPO, "tokenizer.json")
    config = json.loads(download(REPO, "tokenizer_config.json").read_text("utf-8"))
    header = {
        "general.architecture": "granitemoe",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.chat_template": config["chat_template"],
    }
    file = ModelFile(read_vocabulary(path, 49155) | header, {})
    turns = [{"role": "user", "content": mixed_text(100_000)}, *chats.calling(chats.CALLS)]
    prompt = build_prompt(file, Tokenizer(file), messages=turns, tools=chats.TOOLS)
    theirs = peers.package("tokenizers").Tokenizer.from_file(str(path))
    assert list(prompt.ids) == theirs.encode(prompt.text).ids
    assert reply_format(config["chat_template"]).calls.name == "granite3"
