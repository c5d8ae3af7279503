"""Drawing a task: operators, then shapes, then a screen for degenerate programs, then the text."""
