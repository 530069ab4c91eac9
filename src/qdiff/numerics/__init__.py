"""Where each engine rounds, and the definition of `exact`."""
