"""Forward passes that can be changed, and the means to run them."""
