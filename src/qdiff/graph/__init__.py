"""The forward pass as data: a list of named operations, which a back end executes."""

from qdiff.graph.operations import *  # noqa: F403
