"""Tasks drawn at random, and a rule-based writer that answers them."""
