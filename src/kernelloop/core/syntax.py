"""Parsing Python from any thread."""

import ast
import symtable
import threading
import warnings

# Python 3.11 counts its parser's depth for all threads together, and raises SystemError if two overlap. The filters of
# `warnings` are shared as well.
_ALONE = threading.RLock()


def parse(text: str) -> ast.Module:
    with _ALONE, warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def top_level_names(text: str) -> set[str]:
    with _ALONE, warnings.catch_warnings(action="ignore"):
        symbols = symtable.symtable(text, "task.py", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
