import json
import random
import re
from types import SimpleNamespace

import pytest
from support import peers
from support.gguf_files import write_gguf
from support.mixed_text import mixed_text

from qdiff.errors import QdiffError
from qdiff.files.model_file import ModelFile
from qdiff.sources import open_model
from qdiff.text.pretokenizers import PRETOKENIZERS
from qdiff.text.tokenizer import Tokenizer

KEY = "tokenizer.ggml."
MEGABYTE = 1 << 20


def vocabulary(name):
    return peers.llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"


def llama_tokenize(model, text, folder, *options):
    """llama.cpp's ids, and the tokens at which it would stop generating."""
    prompt = folder / "prompt.txt"
    prompt.write_bytes(text.encode())
    done = peers.run("llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", *options)
    stops = {int(token) for token in re.findall(r"EOG token += (\d+)", done.stderr)}
    return json.loads(done.stdout), stops


def assert_agrees_with_llama_cpp(model, text, folder, special=True):
    tokenizer = Tokenizer(open_model(model))
    expected, stops = llama_tokenize(model, text, folder, *["--no-parse-special"] * (not special))
    ids = [tokenizer.bos] * tokenizer.adds_bos + tokenizer.encode(text, special=special)
    pairs = enumerate(zip([*ids, None], [*expected, None], strict=False))
    at = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
    assert at is None, [list(map(tokenizer.piece, x[at:][:6])) for x in (ids, expected)]
    assert tokenizer.stop_ids == stops


def tiny(model="gpt2", tokens=("a", "b", "ab"), **keys):
    keys = {"model": model, "tokens": tokens, "merges": ["a b"], "pre": "qwen2"} | keys
    metadata = {KEY + key: value for key, value in keys.items() if value is not None}
    embeddings = SimpleNamespace(shape=(len(tokens or "abc"), 8))
    return Tokenizer(ModelFile(metadata, {"token_embd.weight": embeddings}))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gemma's 262,144 tokens in the form that Gemma 3's files have them."""
    source = open_model(vocabulary("gemma-4")).metadata
    tokens, kinds = list(source[KEY + "tokens"]), source[KEY + "token_type"].tolist()
    for index, token in enumerate(tokens[:238]):
        if index > 5 and token != "▁":
            tokens[index], kinds[index] = token.replace("▁", " "), 4
    tokens[46:53] = [f"<spare{index}>" for index in range(7)]  # Gemma 4's tool markers
    tokens[105:107], kinds[105:107] = ["<start_of_turn>", "<end_of_turn>"], [3, 3]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": kinds,
        "scores": [-float(index // 2) for index in range(len(tokens))],  # in pairs, to have ties
        "add_space_prefix": False,
        "bos_token_id": (2, 4),
        "eos_token_id": (1, 4),
    }
    path = tmp_path_factory.mktemp("gemma") / "vocabulary.gguf"
    return write_gguf(path, {KEY + key: value for key, value in keys.items()}, (), "gemma3")


@pytest.fixture(scope="module")
def wordless():
    """A text, and merges learnt on it without cutting it into words: any wrong cut shows."""
    tokenizers = peers.package("tokenizers")
    text = mixed_text(30_000, seed=1)
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=6000, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    learner.train_from_iterator([text], trainer)
    learnt = json.loads(learner.to_str())["model"]
    # The last merges are withheld, so that it matters whether a whole word is looked up.
    return text, {
        KEY + "model": "gpt2",
        KEY + "tokens": sorted(learnt["vocab"], key=learnt["vocab"].get),
        KEY + "merges": [" ".join(pair) for pair in learnt["merges"][:-500]],
        KEY + "bos_token_id": (0, 4),
        KEY + "eos_token_id": (1, 4),
    }


@pytest.mark.parametrize(
    "name",
    "llama-spm llama-bpe qwen2 deepseek-coder deepseek-llm phi-3 "  # noqa: SIM905
    "gpt-2 mpt refact starcoder command-r qwen35 gemma-4".split(),
)
def test_ids_equal_the_vocabulary_cases_of_llama_cpp(name):
    path = vocabulary(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = Tokenizer(open_model(path))
    ids = [tokenizer.encode(text, special=False) for text in texts[: len(lines)]]
    assert len(ids) > 40
    assert ids == [list(map(int, line.split())) for line in lines]


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "starcoder"])
def test_a_megabyte_of_mixed_text_equals_llama_cpp(name, tmp_path):
    assert_agrees_with_llama_cpp(vocabulary(name), mixed_text(MEGABYTE), tmp_path)


def test_a_megabyte_in_gemmas_vocabulary_equals_llama_cpp(gemma, tmp_path):
    assert_agrees_with_llama_cpp(gemma, mixed_text(MEGABYTE), tmp_path)


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "refact"])
def test_todays_vocabularies_equal_llama_cpp_with_all_their_special_tokens(name, tmp_path):
    metadata = open_model(vocabulary(name)).metadata
    kinds = zip(metadata[KEY + "tokens"], metadata[KEY + "token_type"], strict=True)
    specials = [token for token, kind in kinds if kind in (3, 4)]
    text = mixed_text(100_000) + " a".join(specials) + "".join(specials) + "</s>"
    assert_agrees_with_llama_cpp(vocabulary(name), text, tmp_path)


@pytest.mark.parametrize(
    "ends",
    [
        "<|end|> <|return|> <|call|> <|start|> <|channel|> <|endoftext|>",  # gpt-oss
        "<|end|> <|endoftext|> <|user|>",  # Phi
        "<|im_end|> <|tool_call_end|> <|endoftext|>",  # LFM2, Nemotron
        "<｜end▁of▁sentence｜> <｜fim▁begin｜> <｜User｜>",
        "</s> [INST] [TOOL_CALLS]",
        "<|end_of_text|> <|end_of_role|> <fim_pad> <reponame>",  # Granite
    ],
)
def test_each_familys_end_tokens_are_those_of_llama_cpp(ends, wordless, tmp_path):
    _, metadata = wordless
    tokens = metadata[KEY + "tokens"][:256]
    keys = {
        KEY + "pre": "gpt-4o",
        KEY + "merges": metadata[KEY + "merges"][:1],
        KEY + "tokens": tokens + ends.split(),
        KEY + "token_type": [1] * len(tokens) + [3] * len(ends.split()),
    }
    model = write_gguf(tmp_path / "vocabulary.gguf", metadata | keys)
    for special in True, False:
        assert_agrees_with_llama_cpp(model, ends, tmp_path, special)


@pytest.mark.parametrize(
    ("name", "special"), [("llama-spm", False), ("mpt", False), ("phi-3", True)]
)
def test_special_tokens_are_found_as_llama_cpp_finds_them(name, special, tmp_path):
    assert_agrees_with_llama_cpp(vocabulary(name), mixed_text(30_000), tmp_path, special)


# The build of llama.cpp that the tests use is older than these two.
@pytest.mark.parametrize("name", [n for n in PRETOKENIZERS if n not in ("minicpm5", "glm5")])
def test_each_pretokenizer_cuts_as_llama_cpp_does(name, wordless, tmp_path):
    text, metadata = wordless
    if PRETOKENIZERS[name] == PRETOKENIZERS["deepseek-v3"]:
        text = text.replace("~", "^")  # That build takes no tilde for a symbol. Later ones do.
    model = write_gguf(tmp_path / "vocabulary.gguf", metadata | {KEY + "pre": name})
    assert_agrees_with_llama_cpp(model, text, tmp_path)


@pytest.mark.parametrize("name", ["llama-spm", "qwen2"])
def test_a_stream_gives_back_the_text_and_never_breaks_a_character(name):
    tokenizer = Tokenizer(open_model(vocabulary(name)))
    text = re.sub("[\ufffd▁]", "", mixed_text(30_000))
    ids = tokenizer.encode(text, special=False)
    stream = tokenizer.stream()
    pieces = [stream.push(token) for token in ids]
    assert "" in pieces
    assert "".join(pieces) + stream.finish() == " " * (name == "llama-spm") + text

    noise = random.Random(0).choices(range(300), k=2000)  # mostly single bytes
    stream = tokenizer.stream()
    assert "".join(map(stream.push, noise)) + stream.finish() == tokenizer.decode(noise)


def test_an_unfinished_character_is_replaced_at_the_end_and_shown_as_bytes():
    tokenizer = tiny("llama", ["<unk>", "<s>", "</s>", "<0xE2>"], token_type=[2, 3, 3, 6])
    stream = tokenizer.stream()
    assert (stream.push(3), stream.finish(), tokenizer.piece(3)) == ("", "\ufffd", r"\xe2")


def test_control_tokens_can_be_hidden_but_user_defined_ones_are_text():
    tokenizer = tiny(tokens=["a", "<|im_end|>", "<think>", "[PAD3]"], token_type=[1, 1, 4, 5])
    assert tokenizer.decode(range(4)) == "a<|im_end|><think>"
    assert tokenizer.decode(range(4), special=False) == "a<think>"
    assert tokenizer.stream(special=False).push(1) == ""
    assert tokenizer.piece(3) == "[PAD3]"


def test_ollamas_list_of_end_tokens_stops_generation():
    assert tiny(eos_token_id=0, eos_token_ids=[2, 99]).stop_ids == {0, 2}


@pytest.mark.parametrize(("pre", "cause"), [("novel", "'novel'"), (None, "no pre-tokenizer")])
def test_a_pretokenizer_is_never_guessed_and_decoding_needs_none(pre, cause):
    tokenizer = tiny(pre=pre)
    assert tokenizer.decode([2, 0]) == "aba"
    with pytest.raises(QdiffError, match=f"{cause}.*--tokens"):
        tokenizer.encode("ab")


@pytest.mark.parametrize(
    ("keys", "text", "cause"),
    [
        ({"model": "none", "tokens": None}, "[1][0]", "has no tokenizer"),
        ({"model": None, "tokens": None}, "[1][0]", "has no tokenizer"),
        ({"model": None, "tokens": ["Ġ", "a", "b"]}, "a ", "has no tokenizer"),
        ({"model": "t5", "tokens": ["▁b", "a", "c"]}, "a b", "tokenizer 't5'"),
        ({"normalizer.lowercase": True}, "ba", "sets 'tokenizer.ggml.normalizer.lowercase'"),
    ],
)
def test_ids_need_no_tokenizer(keys, text, cause):
    tokenizer = tiny(eos_token_id=2, **keys)
    assert (tokenizer.decode([1, 0]), tokenizer.stop_ids, len(tokenizer)) == (text, {2}, 3)
    assert tiny().can_encode
    assert not tokenizer.can_encode
    with pytest.raises(QdiffError, match=f"{cause}.*--tokens"):
        tokenizer.encode("a")


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: tiny("bert").encode("a"), "tokenizer 'bert'"),
        (lambda: tiny().decode([3]), "no token 3.* 0 to 2"),
        (lambda: tiny().piece(-1), "no token -1"),
        (lambda: tiny().encode("a\udcff"), "not valid Unicode at character 2"),
        (lambda: tiny(token_type=[1]).encode("a"), "covers 1 of 3 tokens"),
        (lambda: tiny(merges=None).encode("a"), "lacks.*merges"),
        (lambda: tiny("llama", add_space_prefix=False).encode("é"), "cannot spell 'é'"),
    ],
)
def test_bad_input_is_named(act, cause):
    with pytest.raises(QdiffError, match=cause):
        act()
