"""Speed, measured beside llama.cpp."""
