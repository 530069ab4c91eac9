"""`qdiff serve`. A request goes through `guard`, `app`, one of `apis/`, and the `worker`."""
