"""The verdict on a run that has only tokens or text."""
