"""One module for each API: it reads a request's fields, and writes the response or its events."""
