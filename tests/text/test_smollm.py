"""The whole way from a message to ids, on a real model, against transformers."""

from support import peers
from support.mixed_text import mixed_text

from qdiff.files.hub import download
from qdiff.making.demo import REPO, demo_file
from qdiff.sources import open_model
from qdiff.text.prompt import build_prompt
from qdiff.text.tokenizer import Tokenizer


def test_smollms_prompt_and_ids_are_the_published_ones():
    file = open_model(demo_file("Q8_0"))
    messages = [{"role": "user", "content": mixed_text(100_000)}]
    prompt = build_prompt(file, Tokenizer(file), messages=messages)

    theirs = peers.package("transformers").AutoTokenizer.from_pretrained(REPO)
    text = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert prompt.text == text

    # Not `theirs.encode`: AutoTokenizer drops the step of tokenizer.json that isolates digits.
    published = peers.package("tokenizers").Tokenizer.from_file(
        str(download(REPO, "tokenizer.json"))
    )
    assert list(prompt.ids) == published.encode(text).ids
