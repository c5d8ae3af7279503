"""Validation, the best and kept models, extending a run, and the record that guards it."""

import json
import resource

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kernelloop import Task, UserError
from kernelloop.core.journal import read_journal
from kernelloop.policy import build_prompt, format_reply
from kernelloop.rl import GrpoConfig, train_grpo
from kernelloop.sft import SftConfig, train_sft
from kernelloop.sft.samples import read_samples
from kernelloop.sft.trainer import collate, tokenize
from kernelloop.sft.validation import split
from kernelloop.training import output
from kernelloop.training.callbacks import STOP_FILE
from kernelloop.training.models import load_tokenizer
from kernelloop.training.ownership import claim, starts

SFT = {"per_device_train_batch_size": 1, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
GRPO = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 100, "temperature": 0.6}
GRPO |= {"learning_rate": 1e-4, "lr_scheduler_type": "constant"}
VALIDATED = {"eval_strategy": "steps", "eval_steps": 2}


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def steps(summary, key):
    return [row["step"] for row in summary.history if key in row]


@pytest.fixture
def sft(undecided, samples, judge, tmp_path):
    def train(name, data=samples, **values):
        return train_sft(SftConfig(**SFT | values), str(undecided), data, tmp_path / name, "cpu", lambda: judge)

    return train


@pytest.fixture
def grpo(undecided, double, judge, tmp_path):
    def train(name, judge=judge, model=undecided, tasks=(double.task,), **values):
        return train_grpo(GrpoConfig(**GRPO | values), str(model), tasks, judge, tmp_path / name)

    return train


def test_sft_validates_keeps_its_best_and_learns_what_it_would_have(sft, samples, tmp_path, capsys):
    summary = sft("run", max_steps=5, eval_data=str(samples), keep_steps=4, load_best_model_at_end=True, **VALIDATED)
    sft("plain", max_steps=5)

    assert "validation tasks are trained on too" in capsys.readouterr().err
    scores = [row for row in summary.history if "eval_loss" in row]
    assert [row["step"] for row in scores] == [2, 4, 5]
    replies = [next(read_journal(tmp_path / f"run/validation/step-{row['step']:06d}.jsonl")) for row in scores]
    assert {reply["verdict"]["status"] for reply in replies} <= {"correct", "wrong"}
    assert [row["eval_judge/correct"] for row in scores] == [reply["reward"] for reply in replies]

    best, least = tmp_path / "run/best", min(scores, key=lambda row: row["eval_loss"])
    assert output.read_best(tmp_path / "run").step == least["step"]
    loss = AutoModelForCausalLM.from_pretrained(best)(
        **collate(tokenize(load_tokenizer(str(best)), read_samples(samples)))
    ).loss
    assert loss.item() == pytest.approx(least["eval_loss"], rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(best), rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path / "run/resume"), weights(tmp_path / "plain"), rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/kept/step-4").config.use_cache


def test_a_best_model_is_never_lost_to_a_change_of_validation(sft, samples, tmp_path, capsys):
    values = VALIDATED | {"eval_data": str(samples), "eval_steps": 1, "greater_is_better": True}  # So step 1 is best.
    sft("run", max_steps=1, **values)
    first = weights(tmp_path / "run/best")

    sft("run", max_steps=2, eval_judge=False, **values)
    assert output.read_best(tmp_path / "run").step == 1
    sft("run", max_steps=3, eval_judge=False, metric_for_best_model="judge/correct", **values)
    assert "no value for eval_judge/correct" in capsys.readouterr().err
    sft("run", max_steps=4, eval_judge=False, metric_for_best_model="mean_token_accuracy", **values)

    assert output.read_best(tmp_path / "run").step == 4 and "kept/step-1" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "run/kept/step-1"), first, rtol=0, atol=0)


def test_a_run_that_never_saved_starts_without_its_old_rollouts(tmp_path):
    for model in ("one", "another"):
        with claim(tmp_path, GrpoConfig(), model, "data"):
            (tmp_path / "rollouts").mkdir(exist_ok=True)
            (tmp_path / "rollouts" / model).touch()
    assert [path.name for path in (tmp_path / "rollouts").iterdir()] == ["another"]


def test_a_held_out_task_takes_all_of_its_pairs_along(double, judge, tmp_path):
    tasks = [Task(f"times {n}", double.task.source.replace("2.0", f"{n}.0")) for n in range(40)]
    trace, reply = judge.trace(double.task), format_reply("Scale it.", double.right)
    prompts = [build_prompt(task, trace, policy="library", target=judge.target) for task in tasks]
    repair = [{"role": "assistant", "content": "x"}, {"role": "user", "content": "Verdict: wrong"}]
    rows = [{"prompt": prompt + more, "completion": reply} for prompt in prompts for more in ([], repair)]
    (data := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    trained, held = split(read_samples(data), data, SftConfig(**VALIDATED))

    assert (len(trained), len(held.pairs), len(held.prompts)) == (76, 4, 2)
    assert not {pair.prompt[0]["content"] for pair in trained} & {pair.prompt[0]["content"] for pair in held.pairs}
    assert all(prompts[[t.source for t in tasks].index(task.source)] == asked for task, asked in held.prompts.items())

    (tmp_path / "validation.jsonl").write_text(json.dumps({"prompt": "a graph", "completion": "x", "task_id": "t"}))
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"name": "t", "source": double.task.source, "group": "g"}))
    trained, held = split(read_samples(data), data, SftConfig(**VALIDATED))
    assert len(trained) == 80 and list(held.prompts) == [Task("t", double.task.source, "g")]


def test_grpo_validates_on_a_task_that_it_never_trains_on(grpo, double, tmp_path):
    tasks = [double.task, Task("twin", double.task.source + "\n")]
    summary = grpo("run", tasks=tasks, max_steps=2, num_generations_eval=3, **VALIDATED)

    trained = {row["task"] for path in tmp_path.glob("run/rollouts/*") for row in read_journal(path)}
    replies = list(read_journal(tmp_path / "run/validation/step-000002.jsonl"))
    assert len(replies) == 3 and {reply["task"] for reply in replies} == {"double", "twin"} - trained
    assert summary.history[-1]["eval_reward"] == pytest.approx(sum(reply["reward"] for reply in replies) / 3)
    assert output.read_best(tmp_path / "run").metric == "eval_reward"
    card = (tmp_path / "run/README.md").read_text()
    assert "2 steps of GRPO" in card and "None" not in card

    grpo("plain", tasks=[task for task in tasks if task.name in trained], max_steps=2)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "plain"), rtol=0, atol=0)
    with pytest.raises(UserError, match="kept 1 rows of its data for validation, and it would now be 0"):
        grpo("run", tasks=tasks, max_steps=3)
    with pytest.raises(UserError, match="would leave none to train on: give eval_data"):
        grpo("alone", max_steps=1, **VALIDATED)


def test_an_extended_run_ends_with_the_weights_of_an_unbroken_one(sft, tmp_path):
    sft("run", max_steps=3)
    summary = sft("run", max_steps=7, logging_steps=2, save_steps=2, save_total_limit=3)
    sft("unbroken", max_steps=7, keep_optimizer=False)

    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert steps(summary, "loss") == [1, 2, 3, 4, 6, 7] == [r["step"] for r in read_journal(tmp_path / "run/log.jsonl")]
    assert [path.name for path in output.checkpoints(tmp_path / "run")] == [f"checkpoint-{n}" for n in (4, 6, 7)]
    assert not (tmp_path / "unbroken/resume").exists()
    assert [start.from_step for start in starts(tmp_path / "run")] == [0, 3]
    with pytest.raises(UserError, match="max_steps was 7 and is now 5"):
        sft("run", max_steps=5)


@pytest.mark.parametrize("keep_optimizer", [True, False])
@pytest.mark.slow
def test_an_extension_takes_up_the_longer_schedule_where_it_stands(sft, tmp_path, keep_optimizer):
    options = {"lr_scheduler_type": "linear", "keep_optimizer": keep_optimizer}
    sft("run", max_steps=2, **options)
    rates = [row["learning_rate"] for row in sft("run", max_steps=4, **options).history]
    assert rates == pytest.approx([1e-3, 0.5e-3, 0.5e-3, 0.25e-3])


@pytest.mark.slow
def test_a_run_that_the_clock_ended_needs_more_seconds_and_not_more_steps(sft, capsys):
    assert sft("run", max_steps=3, max_seconds=1e-6).steps == 1
    with pytest.raises(UserError, match="max_seconds"):
        sft("run", max_steps=3, max_seconds=2e-6)
    assert (
        sft("run", max_steps=4, max_seconds=1e-6).steps == 1 and "all that its limits allow" in capsys.readouterr().err
    )
    assert sft("run", max_steps=3, max_seconds=1e6).steps == 3


@pytest.mark.slow
def test_an_adapter_with_a_kl_term_is_extended_from_its_own_weights(sft, grpo, tmp_path):
    sft("adapter", max_steps=1, lora={"rank": 2})
    for name, max_steps in [("run", 1), ("run", 2), ("unbroken", 2)]:
        grpo(
            name,
            model=tmp_path / "adapter",
            max_steps=max_steps,
            beta=0.01,
            num_generations=8,
            per_device_train_batch_size=8,
        )
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=1e-7)


def test_a_run_told_to_stop_saves_and_one_killed_after_its_last_step_makes_no_more(sft, tmp_path, monkeypatch):
    monkeypatch.setenv(STOP_FILE, str(tmp_path / "stop"))
    (tmp_path / "stop").touch()
    with pytest.raises(UserError, match="Step 1 is saved"):
        sft("run", max_steps=5)
    (tmp_path / "stop").unlink()
    before = weights(tmp_path / "run/checkpoint-1")
    assert sft("run", max_steps=1).steps == 1
    torch.testing.assert_close(weights(tmp_path / "run"), before, rtol=0, atol=0)


@pytest.mark.slow
def test_other_rules_or_an_edited_reward_are_refused_with_the_difference(grpo, judge, tmp_path, capsys):
    (mine := tmp_path / "mine.py").write_text("def reward(attempt):\n    return 1.0 * attempt.verdict.correct\n")
    options = {"reward": f"{mine}:reward", "max_completion_length": 4}
    grpo("run", max_steps=1, **options)
    (start,) = starts(tmp_path / "run")
    assert (start.made_by.judge["policy"], start.made_by.reward_source) == ("library", mine.read_text())
    assert start.made_by.versions["torch"] == torch.__version__.partition("+")[0]

    mine.write_text("# Only a comment is new.\n" + mine.read_text())
    grpo("run", max_steps=1, **options)
    with judge.variant(policy="strict") as strict, pytest.raises(UserError) as refusal:
        grpo("run", judge=strict, max_steps=2, **options)
    assert 'judge.policy was "library" and is now "strict"' in str(refusal.value)
    mine.write_text(mine.read_text().replace("1.0", "2.0"))
    with pytest.raises(UserError, match=r"`- return 1\.0 \* attempt.*`\+ return 2\.0 .*--allow_change"):
        grpo("run", max_steps=2, **options)
    with pytest.raises(UserError, match=r"reward\.preset was .*--allow_change"):
        grpo("run", max_steps=2, **options | {"reward": "kevin"})
    assert output.read_summary(tmp_path / "run").steps == 1

    assert grpo("run", max_steps=2, allow_change=True, **options).steps == 2
    assert "the run continues, though the reward function was edited" in capsys.readouterr().err
    assert grpo("run", max_steps=2, **options).steps == 2


@pytest.mark.parametrize("options", [{"save_steps": 1}, {"keep_steps": 1}, {"keep_optimizer": False}])
@pytest.mark.slow
def test_a_full_disk_is_one_line_and_loses_no_checkpoint(sft, tmp_path, options):
    sft("run", max_steps=1)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))
    try:
        with pytest.raises(UserError, match=r"^cannot save .* MB free there\).* continues from step 1$"):
            sft("run", max_steps=3, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert output.checkpoints(tmp_path / "run") == [tmp_path / "run/checkpoint-1"]
    assert sft("run", max_steps=2, **options).steps == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"eval_data": "pairs.jsonl"}, "need validation"),
        ({"load_best_model_at_end": True}, "need validation"),
        ({"metric_for_best_model": "loss"} | VALIDATED, "give one of reward, judge/correct"),
        ({"save_strategy": "best"}, "always keeps its best"),
    ],
)
def test_validation_that_cannot_work_is_refused_at_once(values, message):
    with pytest.raises(ValueError, match=message):
        GrpoConfig(**values)


def test_a_run_that_follows_the_clock_continues_at_the_clocks_learning_rate(sft, tmp_path, monkeypatch):
    options = {"max_steps": 4, "max_seconds": 1e6, "lr_scheduler_type": "linear"}
    monkeypatch.setenv(STOP_FILE, str(tmp_path))
    with pytest.raises(UserError, match="Step 1 is saved"):
        sft("run", **options)
    monkeypatch.delenv(STOP_FILE)
    output.seal(tmp_path / "run/checkpoint-1", seconds=0.8e6)
    assert sft("run", **options).history[1]["learning_rate"] == pytest.approx(0.25e-3)
