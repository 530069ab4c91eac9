"""The model that runs a forward pass: its sessions, its KV cache and its scheduler."""
