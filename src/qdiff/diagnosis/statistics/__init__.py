"""Projection, whitening, regression and fit: how two errors are compared."""
