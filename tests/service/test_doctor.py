"""`kernelloop doctor`. Most cases borrow the session's judge over HTTP, which spares each a start."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kernelloop import Settings, UserError
from kernelloop.cli import app
from kernelloop.pipeline.doctor import machine
from kernelloop.sandbox.process import landlock
from kernelloop.sandbox.service import probe, running

ROOT = Path(__file__).parents[2]
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}END{% endfor %}"


@pytest.fixture
def doctor(judge):
    def run(*arguments):
        result = CliRunner().invoke(
            app, ["doctor", "--json", "--judge", url, "--no-measure", *map(str, arguments)], catch_exceptions=False
        )
        return result.exit_code, {row["check"]: row for row in map(json.loads, result.stdout.splitlines())}

    with running(judge) as url:
        yield run


@pytest.fixture
def model(tmp_path):
    """A model's folder with this chat template."""
    from kernelloop.training import scratch
    from kernelloop.training.config import Scratch

    def make(template):
        shape = Scratch(layers=1, width=16, heads=1, context=2048)
        tokenizer = scratch.train_tokenizer([probe.ANSWER], shape)
        tokenizer.chat_template = template.replace("END", tokenizer.eos_token)
        scratch.create(shape, tokenizer, tmp_path / "model", 0)
        return tmp_path / "model"

    return make


def statuses(found, stage):
    return [found[f"{stage} {check}"]["status"] for check in ("model", "chat template", "end token", "lengths")]


def test_without_the_training_libraries_it_checks_all_but_the_recipe():
    hide = "import sys; sys.modules.update(dict.fromkeys(['trl', 'accelerate', 'datasets', 'peft', 'torch']))"
    line = [sys.executable, "-c", f"{hide}; import kernelloop.cli as cli; cli.main()", "doctor", "smoke", "--json"]
    result = subprocess.run([*line, "--device", "cpu"], capture_output=True, text=True, check=False)
    found = {row["check"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert [found[check]["status"] for check in ("versions", "judge", "jail", "verdict")] == ["ok"] * 4, result.stderr
    assert (result.returncode, found["recipe"]["mend"]) == (1, "pip install 'kernelloop[train]'")


def test_a_machine_without_landlock_and_an_old_library(monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 0)
    jail = machine.jail(Settings(), None)
    assert jail.status == "fail" and "Landlock" in jail.detail and jail.mend
    version = machine._version
    monkeypatch.setattr(machine, "_version", lambda name: "2.1.0" if name == "triton" else version(name))
    old = next(machine.versions())
    assert old.status == "fail" and "triton is 2.1.0" in old.detail and old.mend.startswith("pip install 'triton>=")


def test_a_judge_that_passes_anything_fails(judge, monkeypatch):
    verdict = judge.backend.verdict
    monkeypatch.setattr(judge.backend, "verdict", lambda task, _: verdict(task, probe.ANSWER))
    assert machine.verdict(judge).detail.startswith("a wrong kernel got correct")
    assert machine.jail(Settings(), judge).status == "fail"


def test_the_recipes_address_is_tried(tmp_path, dead_url):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {{}}\nsft: {{}}\ngrpo: {{}}\njudge: {{url: '{dead_url}', outage_seconds: 0}}")
    result = CliRunner().invoke(app, ["doctor", str(recipe)])
    assert result.exit_code == 1
    assert f"fail judge the judge at {dead_url}" in " ".join(result.stdout.split()) and "to mend: " in result.stdout


@pytest.mark.parametrize(("name", "stages"), [("smoke", ["sft", "grpo"]), (ROOT / "rl/smoke.yaml", ["grpo"])])
def test_shipped_recipes_pass(doctor, name, stages):
    code, found = doctor(name)
    assert code == 0 and all(statuses(found, stage) == ["ok"] * 4 for stage in stages), found


@pytest.mark.parametrize(
    ("template", "limit", "expected"),
    [
        (TURNS, 2048, ["ok", "ok", "ok", "ok"]),
        (TURNS, 200, ["ok", "ok", "ok", "warn"]),
        (TURNS.replace("END", "\n"), 4, ["ok", "ok", "warn", "fail"]),
        (TURNS.replace("m.content", "m.content[:40]"), 2048, ["ok", "fail", "ok", "ok"]),
        ("{{ raise_exception('needs a system message') }}", 2048, ["fail", "skipped", "skipped", "skipped"]),
    ],
)
def test_template_end_token_and_lengths(doctor, model, tmp_path, template, limit, expected):
    rows = [{"prompt": "Double it.", "completion": "x = 1\n" * lines} for lines in (1, 100)]
    (tmp_path / "sft.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {"model": str(model(template)), "data": str(tmp_path), "output_dir": "unused", "max_length": limit}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    code, found = doctor(tmp_path / "job.yaml")
    assert (statuses(found, "sft"), code) == (expected, "fail" in expected), found


@pytest.mark.parametrize(
    ("reply", "words"), [(64, "of the first 1,"), (2040, "1 would be left out"), (2048, "no room")]
)
def test_prompts_must_leave_room_for_a_reply(doctor, model, relu, tmp_path, reply, words):
    job = {"model": str(model(TURNS)), "data": str(relu.folder / "tasks/relu_scale.py"), "output_dir": "unused"}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"max_completion_length": reply}))
    code, found = doctor(tmp_path / "job.yaml")
    assert words in found["grpo lengths"]["detail"] and code == (reply > 64)


def test_prompts_are_measured_in_the_models_style(doctor, judge, relu, tmp_path):
    from kernelloop.policy.prompt import prompt_for
    from kernelloop.training import models

    job = {"model": "shipped", "data": str(relu.folder / "tasks/relu_scale.py"), "output_dir": "unused", "turns": 1}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    tokenizer = models.load_tokenizer("shipped")
    prompt = prompt_for(relu.task, judge.trace(relu.task), judge, style="graph")
    (ids,) = models.encode(tokenizer, models.render(tokenizer, [prompt]))
    assert f"the longest has {len(ids)}," in doctor(tmp_path / "job.yaml")[1]["grpo lengths"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("reply", [None, 32])
def test_a_stage_is_timed_for_as_many_steps_as_its_data_makes(doctor, model, relu, tmp_path, reply):
    (tmp_path / "sft.jsonl").write_text((json.dumps({"prompt": "Double it.", "completion": "x = 1"}) + "\n") * 20)
    job = {"model": str(model(TURNS)), "output_dir": "unused", "per_device_train_batch_size": 8}
    job |= (
        {"data": str(relu.folder / "tasks/relu_scale.py"), "max_completion_length": reply}
        if reply
        else {"data": str(tmp_path)}
    )
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    code, found = doctor(tmp_path / "job.yaml", "--measure")
    memory, time = (found[f"{'grpo' if reply else 'sft'} {check}"] for check in ("memory", "time"))
    assert (code, memory["status"], time["status"]) == (0, "ok", "ok"), found
    assert ("for 3 steps" if reply else "for 9 steps") in time["detail"]
    assert (
        ("tokens a second in generation" in time["detail"]) == ("8 replies at once" in memory["detail"]) == bool(reply)
    )


def test_the_memory_of_a_large_model_is_worked_out_without_making_it():
    from transformers import Qwen3Config

    from kernelloop.pipeline.doctor.memory import Workload, estimate
    from kernelloop.training.config import Lora

    sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    args = SimpleNamespace(bf16=True, fp16=False, gradient_checkpointing=True)
    work = Workload(Qwen3Config(**sizes), None, 4096, 8192, rows=1, generated_rows=2)
    full, adapted = estimate(work, args, shards=8), estimate(work._replace(lora=Lora(rank=32)), args)
    assert (full.parameters, full.state, full.cache) == (8_190_735_360, 2 * 8_190_735_360, 2 * 12_288 * 147_456)
    assert adapted.state == 2 * full.parameters + 16 * 87_293_952


def test_a_recipe_that_cannot_be_read_is_bad_input(doctor):
    with pytest.raises(UserError, match="neither a file nor a built-in recipe"):
        doctor("no-such-recipe")
