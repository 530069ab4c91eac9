"""Results for people to read: in the terminal, and as pages."""
