"""Self-contained pages: no script, and nothing fetched."""
