"""Whose fault other ids are: the template's, the engine's tokenizer's, or the file's."""

import functools
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from support import chats, peers

from qdiff.files.model_file import ModelFile
from qdiff.sources import open_model
from qdiff.text.intended import IntendedPrompt
from qdiff.text.pretokenizers import PRETOKENIZERS
from qdiff.text.readings import check_tokens
from qdiff.text.tokenizer import Tokenizer
from qdiff.text.vocabulary import KEY

TEXT = "He was starring on television in 2024 (as I'm told):\n\n1. Cafe\u0301 สวัสดีครับ ที่นี่ हिन्दी"
CHATML = chats.LIKE_PHI_4.replace("<|{{ m.role }}|>", "<|im_start|>{{ m.role }}\n")
MISTRAL = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"


@functools.cache
def published(name):
    file = open_model(peers.llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf")
    return file, Tokenizer(file)


def changed(name, architecture="llama", **keys):
    metadata = {**published(name)[0].metadata, "general.architecture": architecture}
    file = ModelFile(metadata | {KEY + key: value for key, value in keys.items()}, {})
    return file, Tokenizer(file)


def ids_of(model, **prompt):
    return list(IntendedPrompt.build(*model, **prompt).prompt.ids)


def judged(model, ids, **prompt):
    """The culprit, whether it is the engine's bug, and the words. An answer follows the prompt."""
    remark = check_tokens(model[1], [*ids, 500], IntendedPrompt.build(*model, **prompt))
    return remark.culprit, remark.is_bug, remark.words


def normal(name, token):
    file, tokenizer = published(name)
    kinds = file.numbers(KEY + "token_type").copy()
    kinds[tokenizer.encode(token)] = 1
    return kinds


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("llama-spm", lambda: {"scores": np.zeros(32000)}, "scores are missing"),
        ("qwen2", lambda: {"pre": "default"}, "pre, 'default', cuts"),
        ("llama-bpe", lambda: {"pre": "qwen2", "add_bos_token": True}, "'llama-bpe' does not"),
        ("gpt-2", lambda: {"merges": ["h e"]}, "merges can make"),
        ("qwen2", lambda: {"token_type": normal("qwen2", "<|im_start|>")}, "'<|im_start|>' as"),
    ],
)
def test_the_publishers_ids_show_that_a_damaged_file_is_at_fault(name, damage, words):
    prompt = {"text": "<|im_start|>" + TEXT, "raw": True}
    whole, damaged = published(name), changed(name, **damage())
    culprit, is_bug, said = judged(damaged, ids_of(whole, **prompt), **prompt)
    assert (culprit, is_bug) == ("file", False)
    assert words in said
    # The same two splits, with the roles changed.
    assert judged(whole, ids_of(damaged, **prompt), **prompt)[:2] == ("engine", True)
    assert judged(whole, ids_of(whole, **prompt), **prompt)[:2] == (None, False)


def test_an_engine_that_follows_a_damaged_file_is_not_told_that_all_is_right():
    damaged = changed("llama-spm", scores=np.zeros(32000))
    assert judged(damaged, ids_of(damaged, text=TEXT), text=TEXT)[:2] == ("file", False)


def test_a_step_of_the_publishers_that_a_gguf_lacks_is_no_bug():
    composed = unicodedata.normalize("NFC", TEXT)
    for name, verdict in ("qwen2", ("file", False)), ("gpt-2", ("engine", True)):
        model = published(name)
        assert judged(model, ids_of(model, text=composed), text=TEXT)[:2] == verdict

    model = changed("qwen35", pre="gpt-4o")
    rule = PRETOKENIZERS["gpt-4o"]
    ids = model[1].under(replace(rule, patterns=rule.published)).encode(TEXT)
    for raw in True, False:  # It shows inside another template too.
        assert "approximates" in judged(model, ids, text=TEXT, raw=raw)[2]

    model = published("llama-spm")
    unspaced = [*ids_of(model, text="So</s>"), *model[1].encode_fragment("then")]
    assert judged(model, unspaced, text="So</s>then")[:2] == ("file", False)


def test_llama_cpps_ids_for_granite_are_the_files_fault():
    granite, theirs = changed("refact", "granitemoe"), published("refact")
    culprit, is_bug, words = judged(granite, ids_of(theirs, text=TEXT), text=TEXT)
    assert (culprit, is_bug) == ("file", False)
    assert "pre is 'refact'" in words


def test_a_bos_that_the_file_turns_off_is_the_engines_fault_unless_the_model_needs_it():
    ids = ids_of(published("llama-spm"), text="So")
    for architecture, culprit in ("gemma3", "file"), ("llama", "engine"):
        model = changed("llama-spm", architecture, add_bos_token=False, add_space_prefix=True)
        assert judged(model, ids, text="So")[0] == culprit


def test_another_template_is_told_from_another_split_inside_it():
    model = published("qwen2")
    meant = {"system": "Be brief.", "text": TEXT, "template": chats.template("Qwen3-Coder")}
    other = meant | {"template": CHATML}
    assert judged(model, ids_of(model, **other), **meant)[:2] == ("template", False)

    split = ids_of(changed("qwen2", pre="gpt-2"), **other)
    assert judged(model, split, **meant)[:2] == ("engine", True)

    culprit, is_bug, words = judged(model, ids_of(model, **other | {"system": None}), **meant)
    assert (culprit, is_bug, "drops 'Be brief.'" in words) == ("template", True, True)


def test_a_files_template_in_another_models_markers_is_the_files_fault():
    model = published("qwen2")
    ids = ids_of(model, text=TEXT, template=CHATML)
    culprit, _, words = judged(model, ids, text=TEXT, template=MISTRAL)
    assert (culprit, "prints '[INST]'" in words) == ("file", True)


def test_a_tokenizer_that_changes_spaces_is_named_but_another_text_blames_nothing():
    model = published("gpt-2")
    for read, culprit in (
        (TEXT.replace("\n\n", " "), "engine"),
        (TEXT.replace("told", "sure"), None),
    ):
        assert judged(model, ids_of(model, text=read), text=TEXT)[:2] == (culprit, True)
