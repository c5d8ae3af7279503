"""How selection scales, and what judging beside generation saves. Neither needs a GPU."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated

import typer
from bench_judge import case, distinct

from kernelloop import Judge, Settings, UserError
from kernelloop.cli.common import run_main
from kernelloop.core.files import write_atomic
from kernelloop.data import CurateConfig, curate
from kernelloop.policy import format_reply

PAIR = case("relu_scale", "honest/plain")
app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def samples(count: int, each: int) -> Iterator[str]:
    """Made-up rows of about 2.5 kB, with a task's samples scattered over the file."""
    rng = random.Random(0)
    for number in range(count):
        correct = rng.random() < 0.6
        row = {"task_id": f"task_{number % (count // each)}", "reasoning": "word " * rng.randint(50, 650)}
        row |= {"answer": PAIR[1], "status": "correct" if correct else "wrong"}
        yield json.dumps(row | {"speedup": rng.lognormvariate(0, 0.8) if correct else None}) + "\n"


@app.command()
def select(
    most: Annotated[int, typer.Option(min=1000, help="Rows. A million take 2.5 GB of disk.")] = 1_000_000,
    each: Annotated[int, typer.Option(min=1, max=100, help="Samples a task.")] = 5,
) -> None:
    """Time and peak memory of `kernelloop curate select`, on a quarter, a half and all of the rows."""
    for count in (most // 4, most // 2, most):
        with tempfile.TemporaryDirectory() as folder:
            write_atomic(source := Path(folder, "samples.jsonl"), samples(count, each))
            line = [sys.executable, "-m", "kernelloop", "curate", "select", source, "--output", Path(folder, "kept")]
            start = time.monotonic()
            with subprocess.Popen(line) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise UserError("selection failed")
            figures = {"seconds": round(time.monotonic() - start, 1), "peak_mb": usage.ru_maxrss >> 10}
            print(json.dumps({"samples": count, "file_mb": source.stat().st_size >> 20} | figures), flush=True)


@app.command()
def overlap(answers: int = 128, reply_seconds: float = 1.0) -> None:
    """Curation from a stand-in teacher that takes `reply_seconds` for each of 8 replies at a time."""

    class Teacher(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(reply_seconds)
            self.send_response(200)
            self.end_headers()
            message = {"content": format_reply("One pass.", distinct(PAIR)[1])}
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as server, Judge(Settings(device="cpu")) as judge:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        list(judge.judge_many(distinct(PAIR) for _ in range(4)))
        teacher = {"model": "stand-in", "url": f"http://127.0.0.1:{server.server_port}", "samples": answers}
        for together in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                write_atomic(task := Path(folder, "task.py"), PAIR[0].source)
                values = {"imports": str(task), "exclude": [], "teacher": teacher | {"overlap": together}}
                start = time.monotonic()
                curate(CurateConfig.model_validate(values), judge, Path(folder, "out"))
                print(json.dumps({"overlap": together, "seconds": round(time.monotonic() - start, 1)}), flush=True)
        server.shutdown()


if __name__ == "__main__":
    run_main(app)
