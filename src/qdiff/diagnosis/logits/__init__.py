"""The verdict on logits or top log-probabilities."""
