"""The forward pass, and the model that runs it."""
