"""The names, flags, scripts and HTTP routes of the release."""

import json
import re
import runpy
from pathlib import Path

import httpx
import pytest

from kernelloop.sandbox.service import running

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASED = (HERE / "interface.txt").read_text().splitlines()


def test_every_name_parameter_key_and_flag_is_still_there(capsys):
    runpy.run_path(str(HERE / "interface.py"))
    assert sorted(set(RELEASED) - set(capsys.readouterr().out.splitlines())) == []


def flags_of(command):
    return [line.split()[-1] for line in RELEASED if line.startswith(f"$ kernelloop {command} --")]


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("data/curate.py", flags_of("curate")),
        ("eval/run.py", flags_of("eval")),
        ("sandbox/judge.py", flags_of("judge")),
        ("sandbox/serve.py", flags_of("serve")),
        ("sft/train.py", ["--config"]),
        ("rl/grpo.py", ["--config"]),
        ("rewards/score.py", ["--config"]),
    ],
)
def test_an_entry_script_starts_and_offers_its_flags(script, flags, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [script, "--help"])
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)  # No flag is shortened to fit.
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    assert flags and set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_the_settings_files_keep_their_paths():
    trainings = ["qwen3-8b", "qwen3-8b-lora", "smoke", "smollm2-lora"]
    files = {
        "data": ["gpu", "tiny"],
        "sft": trainings,
        "rl": [*trainings, "mixed-difficulty"],
        "rewards": ["autotriton", "cuda_agent", "default", "drkernel", "kevin"],
    }
    for folder, names in files.items():
        assert set(names) <= {path.stem for path in (ROOT / folder).glob("*.yaml")}


def keys(reply):
    """A JSON reply's keys at every depth, or the names of Prometheus's metrics."""
    if "json" not in reply.headers["content-type"]:
        return set(re.findall(r"^# TYPE (kernelloop_\w+)", reply.text, re.MULTILINE))

    def walk(value, path):
        if isinstance(value, list):
            for item in value:
                yield from walk(item, path)
        elif isinstance(value, dict) and not path.endswith(".stages"):  # Its keys are data.
            for key, item in value.items():
                yield f"{path}.{key}"
                yield from walk(item, f"{path}.{key}")

    return {path.removeprefix(".") for path in walk(reply.json(), "")}


def test_every_route_takes_its_request_and_its_reply_has_its_keys(judge, monkeypatch):
    monkeypatch.delenv("KERNELLOOP_TOKEN", raising=False)
    released = json.loads((HERE / "routes.json").read_text())
    with running(judge) as url, httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        for call in released:
            reply = client.request(call["method"], call["route"], json=call["body"])
            assert (reply.status_code, set(call["keys"]) - keys(reply)) == (call["status"], set()), call["route"]
