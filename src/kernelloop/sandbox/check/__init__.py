"""The worker: admits tasks, and checks and times answers. It never runs an answer's Python."""
