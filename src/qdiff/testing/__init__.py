"""Assertions for the authors of other engines. docs/testing.md is the manual."""

from qdiff.testing.assertions import assert_greedy_text, assert_logits_close

__all__ = ["assert_greedy_text", "assert_logits_close"]
