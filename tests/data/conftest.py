import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def rows():
    return lambda path: [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="session")
def command():
    def run(*arguments, script=("-m", "kernelloop", "curate")):
        return subprocess.run([sys.executable, *script, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)

    return run


@pytest.fixture(scope="session")
def module():
    """A task's text, from the body of its `forward`."""

    def text(forward, init="", shapes=((8, 24),), name="Model", arguments="", given="[]"):
        inputs = ", ".join(f"torch.randn{shape}" for shape in shapes)
        return (
            f"import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n\n\nclass {name}(nn.Module):\n"
            f"    def __init__(self{arguments}):\n        super({name}, self).__init__()\n        {init}\n\n"
            f"    def forward(self, {', '.join('xyz'[: len(shapes)])}):\n        {forward}\n\n\n"
            f"def get_inputs():\n    return [{inputs}]\n\n\ndef get_init_inputs():\n    return {given}\n"
        )

    return text


@pytest.fixture(scope="session")
def kernel():
    """An answer that maps each element `x` to `expression`."""
    return lambda expression, name="ModelNew", arguments="": (
        f"""import torch
import triton
import triton.language as tl


@triton.jit
def each(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, i < n)
    tl.store(out_ptr + i, {expression}, i < n)


class {name}(torch.nn.Module):
    def __init__(self{arguments}):
        super({name}, self).__init__()

    def forward(self, x):
        out = torch.empty_like(x)
        each[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), 256)
        return out
"""
    )


class Scripted(ThreadingHTTPServer):
    """For the faults that a real server does not show on demand. `script(request)` gives `(status, body)`, a
    reply's text, or None to hang up. A list as the body is a stream of events, which breaks off at a None."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.script, self.retry_after = [], None, "0.01"

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    @staticmethod
    def reply(content, finish="stop", tokens=100, **fields):
        choice = {"message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        if (result := self.server.script(request)) is None:
            return
        status, body = self.server.reply(result) if isinstance(result, str) else result
        streamed = isinstance(body, list)
        if streamed:
            data = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in body if event).encode()
        else:
            data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data) + (streamed and None in body)))
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Scripted() as scripted:
        threading.Thread(target=scripted.serve_forever, args=[0.01], daemon=True).start()
        yield scripted
        scripted.shutdown()
