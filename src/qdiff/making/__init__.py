"""Making models: from a seed, or from a publisher's checkpoint. The same bytes on every machine."""
