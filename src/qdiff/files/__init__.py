"""GGUF files: where they come from, their headers, and the formats of their tensors."""
