"""How a writer declines a task."""


class NoRule(Exception):
    """The writer cannot answer this task. The message says why."""
