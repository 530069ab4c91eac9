"""The user's own build of llama.cpp, driven through its C library in a child process."""
