"""How each byte-level vocabulary cuts text into words, by its name in `tokenizer.ggml.pre`.

The patterns are the models' published ones. Where llama.cpp approximates one, so does qdiff, as
the ids must be those that it feeds a model.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]  # Each cuts the last one's words at both ends of every match.
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # unless the file says
    # What the publisher's own tokenizer does, and llama.cpp does not:
    composes: bool = False  # It puts text into Unicode's NFC.
    published: tuple[str, ...] = ()  # the patterns that llama.cpp approximates

    def split(self, text: str) -> list[str]:
        import regex

        words = [text]
        for pattern in self.patterns:
            cut = regex.compile(f"({pattern})").split
            words = [part for word in words for part in cut(word) if part]
        return words


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# llama.cpp takes no space for part of a range, here or in DeepSeek's punctuation.
_CJK = r"(?:(?!\s)[\u0800-\u9fa5\uac00-\ud7ff])+"


def _gpt4(digits: str, signs: str = r"[^\s\p{L}\p{N}]+[\r\n]*", letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|\p{{N}}{digits}| ?{signs}|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> Pretokenizer:
    def pattern(upper: str, lower: str) -> str:
        words = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"

    # llama.cpp knows the case of ASCII letters only, and takes no combining mark for a letter.
    caseless = r"\p{Lm}\p{Lo}\p{M}"
    published = pattern(rf"[\p{{Lu}}\p{{Lt}}{caseless}]", rf"[\p{{Ll}}{caseless}]")
    return Pretokenizer((pattern(r"[^\P{L}a-z]", r"[^\P{L}A-Z]"),), published=(published,))


# DeepSeek lists the letters that have case, and leaves these out.
_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6d"
    r"\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
)
_CASED = rf"(?:(?![{_UNLISTED}])[\p{{Lu}}\p{{Ll}}\p{{Lt}}\u0295])"

_DECLARED = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2": Pretokenizer(
        (_gpt4("{1,3}"),), whole_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx chatglm-bpe": Pretokenizer((_gpt4("{1,3}"),)),
    "glm4 glm5": Pretokenizer((_gpt4("{1,3}"),), whole_words=True),
    "qwen2 deepseek-r1-qwen": Pretokenizer((_gpt4(""),), composes=True),
    "megrez stablelm2 kormo f2llmv2 hunyuan solar-open grok-2": Pretokenizer((_gpt4(""),)),
    "qwen35": Pretokenizer(
        (_gpt4("", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),), composes=True
    ),
    "seed-coder": Pretokenizer((_gpt4("", signs=r"[^\s\p{L}\p{N}]+"),)),
    "minicpm5": Pretokenizer((r"\p{N}{1,3}", _gpt4("+")), whole_words=True),
    "tekken": replace(_by_case(""), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": _by_case("{1,3}", f"(?:{_CONTRACTION})?"),
    "gpt-2 phi-2 mpt olmo trillion a.x-4.0 mellum": Pretokenizer((_GPT2,)),
    "granite-docling exaone4 gigachat jais": Pretokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b codeshell": Pretokenizer(
        (r"\p{N}", _GPT2)
    ),
    "bloom poro-chat gpt3-finnish": Pretokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "viking": Pretokenizer((r" ?[^(\s|.,!?…。，、।۔،)]+", r"\p{N}")),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-v3 hunyuan-dense joyai-llm": Pretokenizer(
        (
            r"\p{N}{1,3}",
            r"[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": Pretokenizer(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            r"\s?[!-/:-~！-／：-～‘-‟、。]+",
            r"\s+\Z",
            _CJK,
            r"\p{N}+",
        )
    ),
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRETOKENIZERS = {name: rule for names, rule in _DECLARED.items() for name in names.split()}
