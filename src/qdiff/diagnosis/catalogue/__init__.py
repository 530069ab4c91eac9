"""The roundings and the faults that are tried on a run. One declaration each."""
