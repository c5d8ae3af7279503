"""The `kernelloop` command. Arguments are parsed before anything imports torch."""

import typer

from kernelloop.cli import curate, doctor, eval, generate, inspection, judge, mcp, run, serve, write
from kernelloop.cli.common import run_main

app = typer.Typer(
    help="Train language models to write fast, correct GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run.run)
app.command("inspect")(inspection.command)
app.command("judge")(judge.judge)
app.command("curate")(curate.curate)
app.command("eval")(eval.command)
app.command("write")(write.write)
app.command("optimize")(write.optimize)
app.command("generate")(generate.generate)
app.command("export")(write.export)
app.command("serve")(serve.serve)
app.command("mcp")(mcp.command)
app.command("doctor")(doctor.doctor)
app.add_typer(judge.tasks, name="tasks")


def main() -> None:
    run_main(lambda: app(prog_name="kernelloop"))
