"""How far quantized models are from their original: `qdiff quality`."""
