"""Runs: what an engine was fed and what it computed. docs/run-files.md gives the file format."""

from qdiff.runs.reading import load_run
from qdiff.runs.recording import record, replay, replay_stream
from qdiff.runs.run import Run

__all__ = ["Run", "load_run", "record", "replay", "replay_stream"]
