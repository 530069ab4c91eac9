"""Where runs part ways, why, and what brings them together."""
