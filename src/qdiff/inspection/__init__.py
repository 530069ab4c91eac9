"""What a model file holds, and what each engine would do with it."""
