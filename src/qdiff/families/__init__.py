"""Model families: from a file's header to its forward pass."""
