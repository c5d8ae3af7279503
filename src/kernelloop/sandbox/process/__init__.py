"""Jailed processes: starting, confining, watching and talking to them."""
