"""The verdict on tapped operations, each replayed on its own input."""
