"""The plain data that crosses between the judge and its jailed processes, and the rules on what it may hold."""
