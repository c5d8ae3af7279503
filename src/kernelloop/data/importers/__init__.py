"""Tasks and answers from users' modules and runs, and from published data sets. Nothing here runs or trusts them."""

from kernelloop.data.importers.sources import Imported, imported_run, read_import

__all__ = ["Imported", "imported_run", "read_import"]
