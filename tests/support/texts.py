"""Public English prose that every Python carries, so that none need be committed."""

from functools import cache
from pydoc_data.topics import topics


@cache
def paragraphs():
    """The distinct, long paragraphs of the Python Language Reference, each on one line.

    Several hundred, of 50 to 300 tokens. They vary with Python's version: pin no digest on them.
    """
    first = ["objects", "execmodel", "exceptions", "types"]
    blocks = (block for name in first + sorted(topics) for block in topics[name].split("\n\n"))
    plain = (
        " ".join(block.split())
        for block in blocks
        if block[:1].isalpha() and block.rstrip().endswith(".") and len(block) > 240
    )
    return tuple(dict.fromkeys(plain))


def prose(characters=40_000):
    """Running text, at about 4.7 characters to one of SmolLM2's tokens."""
    text = "\n\n".join(paragraphs())
    assert characters <= len(text)
    return text[:characters]
