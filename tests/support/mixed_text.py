"""Seeded text that is hard on a tokenizer: scripts, code, emoji, odd spaces, special tokens."""

import random
import unicodedata

SENTENCES = [
    "I'm sure they'RE right; we'll see, won't we? It's 3333 or 1,234,567.89 by 2024-07-26.",
    "Über die Brücke ging ein Mädchen, naïve et déjà très fatiguée. İstanbul'ſ ǅungla.",
    "Съешь ещё этих мягких булок. Καλημέρα, κόσμε! Բարեւ աշխարհ. გამარჯობა.",
    "今天天气很好，我们去公园。東京タワーへ行きましょう！안녕하세요, 반갑습니다.",
    "مرحبا بالعالم، ١٢٣٤ שָׁלוֹם עוֹלָם नमस्ते दुनिया। ১২৩ สวัสดีครับ Tiếng Việt",
    "def parse_HTTPResponse(x: int = 0x1F) -> None:\n\treturn {'a': [x**2, -1e-9]}  # ok\n",
    'for (int i = 0; i < n; ++i) {\r\n    printf("%d\\n", a[i] >> 2); /* // */\r\n}\r\n',
    '<div class="a"> </div> <b>https://example.org/a/b?c=d&e=$f</b> `ls ~/ | wc` ^_^',
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️‍🔥 1️⃣ 🦙🦙 ½ ² Ⅻ ∑∞ “quoted” … — ▁▁ 𝐀𝐁𝐂",
]
BLOCKS = [
    (0x01, 0x7F), (0x80, 0x36F), (0x370, 0x6FF), (0x900, 0x10FF), (0x1C80, 0x2BFF),
    (0x2C00, 0x33FF), (0x4E00, 0x9FFF), (0xA640, 0xD7FF), (0xF900, 0xFFFD), (0x10400, 0x1EFFF),
    (0x1F300, 0x1FAFF),
]  # fmt: skip
SPACES = ["", " ", " ", " ", "  ", "    ", "\n", "\n\n", " \n ", "\r\n", "\t", "\xa0", "\u3000"]
ODDITIES = ["\x0b", "\x0c", "\x1c", "\x85", "\u2028", "\u200b", "\ufeff", "\ue000", " " * 40]
MARKERS = [
    "<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end|>",
    "<|begin_of_text|>", "<bos>", "<eos>", "<|user|>", "<|im_", "<fim_prefix>", "<0x41>",
]  # fmt: skip


def mixed_text(size, seed=0):
    """At least `size` bytes of UTF-8."""
    chance = random.Random(seed)
    parts, written = [], 0
    while written < size:
        roll = chance.random()
        if roll < 0.6:
            sentence = chance.choice(SENTENCES)
            start = chance.randrange(len(sentence))
            part = sentence[start : start + chance.randrange(1, 60)]
        elif roll < 0.85:
            block = chance.choice(BLOCKS)
            drawn = [chr(chance.randint(*block)) for _ in range(chance.randrange(1, 8))]
            part = "".join(one for one in drawn if unicodedata.category(one) != "Cn")
        elif roll < 0.92:
            part = str(chance.randrange(10 ** chance.randrange(1, 12)))
        else:
            part = chance.choice(ODDITIES + MARKERS)
        parts.append(part + chance.choice(SPACES))
        written += len(parts[-1].encode())
    return "".join(parts)
