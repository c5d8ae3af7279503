"""Tasks and answers from users' own modules and from published data sets. Nothing here runs or trusts them."""

from kernelloop.data.importers.sources import Imported, read_import

__all__ = ["Imported", "read_import"]
