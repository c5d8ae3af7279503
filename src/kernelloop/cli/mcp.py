"""`kernelloop mcp`."""

from contextlib import closing
from importlib.util import find_spec
from typing import Any

from kernelloop.cli import common
from kernelloop.core.errors import UserError
from kernelloop.sandbox import Judge


@common.judging(*common.CHECKS, "engine", "protocol", "baseline", "extra_shapes", "outage_seconds")
def command(judge_options: dict[str, Any]) -> None:
    """Give an agent the judge and the writer as MCP tools, over standard input and output."""
    if not find_spec("mcp"):
        raise UserError("kernelloop mcp needs the extra 'mcp': pip install 'kernelloop[mcp]'")
    from kernelloop.integrations.mcp import Tools, server

    with Judge(common.settings(**judge_options)) as judge, closing(Tools(judge)) as tools:
        server(tools).run("stdio")
