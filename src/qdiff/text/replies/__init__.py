"""Splits a model's reply into reasoning, content and tool calls, and writes grammars for one."""

from qdiff.text.replies.formats import ReplyFormat, reply_format
from qdiff.text.replies.grammar import free_reply_grammar, grammar_tokenizer, reply_grammar
from qdiff.text.replies.parser import Reply, ReplyParser, parse_reply
from qdiff.text.replies.splitter import Content, Event, Reasoning, ToolCall

__all__ = [
    "Content",
    "Event",
    "Reasoning",
    "Reply",
    "ReplyFormat",
    "ReplyParser",
    "ToolCall",
    "free_reply_grammar",
    "grammar_tokenizer",
    "parse_reply",
    "reply_format",
    "reply_grammar",
]
