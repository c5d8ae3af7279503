"""Several turns, the task sampler and the trackers, through TRL's real trainer."""

import json
import random
import statistics

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer
from trl import GRPOTrainer

from kernelloop import Status, Verdict
from kernelloop.policy import format_reply
from kernelloop.policy.prompt import fence
from kernelloop.rewards.groups import Rollout, teaches
from kernelloop.rl import GrpoConfig, rollouts, train_grpo
from kernelloop.rl.sampler import PassRateSampler

THOUGHT = "A private thought."


@pytest.fixture(scope="module")
def scripted(undecided, double, judge, tmp_path_factory):
    """One step on two turns of three trajectories, whose replies are given. Holds the rows that the loss saw."""
    tokenizer, folder = AutoTokenizer.from_pretrained(undecided), tmp_path_factory.mktemp("turns")
    right, wrong = (format_reply(THOUGHT, code) + tokenizer.eos_token for code in (double.right, double.wrong))
    cut_off = right.removesuffix(tokenizer.eos_token)
    script, rows, compute_loss = iter([[wrong, right, cut_off], [right, wrong, wrong]]), [], GRPOTrainer.compute_loss

    def spy(self, model, inputs, **options):
        assert "tool_mask" not in inputs
        for index, advantage in enumerate(inputs["advantages"].tolist()):
            prompt, reply = (
                inputs[f"{k}_ids"][index][inputs[f"{k}_mask"][index] > 0] for k in ("prompt", "completion")
            )
            rows.append((tokenizer.decode(prompt), tokenizer.decode(reply), advantage))
        return compute_loss(self, model, inputs, **options)

    sizes = {"per_device_train_batch_size": 3, "num_generations": 3, "max_completion_length": 100}
    config = GrpoConfig(**sizes, max_steps=1, turns=2, discount=0.5, report_to=["tensorboard", "wandb"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollouts, "generate", lambda *_: ([tokenizer.encode(t) for t in next(script)], [None] * 3))
        patch.setattr(GRPOTrainer, "compute_loss", spy)
        patch.delenv("WANDB_MODE", raising=False)
        for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(folder / "home"))
        summary = train_grpo(config, str(undecided), [double.task], judge, folder)
    return folder, summary, rows, {right: "right", wrong: "wrong", cut_off: "cut off"}


def test_the_loss_sees_each_turns_reply_with_its_advantage_worked_out_on_paper(scripted):
    _, summary, rows, names = scripted
    # Rewards: [0, 1], [1, 0], [0, 0]. Returns: [0.5, 1], [1, 0], [0, 0].
    told = ["Verdict: wrong", "Verdict: correct", "no finished code block"]
    found = [(next((t for t in told if t in prompt), ""), names[reply], round(a, 5)) for prompt, reply, a in rows]
    assert sorted(found) == [
        ("", "cut off", -0.75),
        ("", "right", 0.75),
        ("", "wrong", 0.0),
        ("Verdict: correct", "wrong", -0.5),
        ("Verdict: wrong", "right", 1.0),
        ("no finished code block", "wrong", -0.5),
    ]
    (logged,) = summary.history
    assert logged["reward"] == pytest.approx(2 / 6)
    assert (logged["judge/correct_in_turn_2"], logged["judge/cut_off"]) == pytest.approx((1 / 3, 1 / 6))
    assert 0 < summary.judge_share < 1 and summary.judge_seconds == pytest.approx(logged["judge/wait_seconds"], 1e-3)


def test_earlier_code_stays_in_the_context_and_earlier_reasoning_leaves_it(scripted, double):
    folder, _, rows, _ = scripted
    assert not any(THOUGHT in prompt for prompt, _, _ in rows)
    assert [fence(double.wrong) in prompt for prompt, _, _ in rows if "Verdict: wrong" in prompt] == [True]
    saved = [json.loads(line) for line in (folder / "rollouts/step-000000.jsonl").read_text().splitlines()]
    assert [(row["turn"], row["advantage"]) for row in saved[:4]] == [(0, 0), (1, 1), (0, 0.75), (1, -0.5)]
    assert saved[0]["verdict"]["message"] in saved[1]["history"][-1]["content"]


def test_both_trackers_get_the_metrics_and_a_table_of_samples(scripted):
    folder = scripted[0]
    (events,) = folder.glob("runs/*/events*")
    board = EventAccumulator(str(events)).Reload()
    assert board.Scalars("train/judge/reward/correct")[0].value == pytest.approx(2 / 6)
    table = board.Tensors("samples/text_summary")[0].tensor_proto.string_val[0].decode()
    assert table.count("<tr>") == 7 and "&lt;think&gt;" in table and "<think>" not in table

    (run,) = folder.glob("wandb/offline-run-*")
    (table,) = (json.loads(path.read_text()) for path in run.glob("files/media/table/samples*"))
    assert [row[table["columns"].index("status")] for row in table["data"]].count("correct") == 2
    assert b"judge/equal_groups" in next(run.glob("*.wandb")).read_bytes()


def test_the_oldest_turns_leave_a_prompt_that_is_too_long(undecided, double):
    trainer = type("Trainer", (), {"processing_class": AutoTokenizer.from_pretrained(undecided)})
    trainer.args = type("Args", (), {"chat_template_kwargs": None})
    history = [{"role": role, "content": f"{n}" * 20} for n, role in enumerate(["assistant", "user"] * 2)]
    reward = type("Reward", (), {"listeners": []})
    kept = [
        rollouts.Rollouts({double.task: history[1:2]}, reward, limit, None)._fit(trainer, double.task, history)[1]
        for limit in (200, 80, 30)
    ]
    assert kept == [history, history[2:], []]


def group(passes, rewards=None):
    verdicts = [Verdict(status=Status.CORRECT if passed else Status.WRONG, engine="replay") for passed in passes]
    return [Rollout("", "", 0, v, r) for v, r in zip(verdicts, rewards or map(float, passes), strict=True)]


def test_weights_worked_out_on_paper():
    sampler = PassRateSampler(5, group_size=2, seed=0)
    sampler.update(1, group([False, False]))
    sampler.update(2, group([True, True], [1.0, 1.5]))
    for passes in ([True, True], [True, True], [False, False]):
        sampler.update(3, group(passes))
    sampler.update(4, group([True, True]))  # Of the two easy tasks, one taught.
    assert sampler.weights() == [1.0, 0.05, 1.0, 0.5, 0.5]
    assert sorted(sampler.draw(5, step=3)) == [0, 1, 2, 3, 4]


def test_sampling_by_pass_rate_leaves_fewer_equal_groups():
    def equal_share(learns):
        rng, sampler, equal = random.Random(0), PassRateSampler(60, group_size=8, seed=0), []
        for step in range(60):
            for task in sampler.draw(8, step):
                answers = group([rng.random() < (0, 1, 0.5)[task % 3] for _ in range(8)])
                equal.append(not teaches(answers))
                if learns:
                    sampler.update(task, answers)
        return statistics.fmean(equal)

    assert equal_share(False) > 0.6 and equal_share(True) < 0.3


def test_each_answer_is_compiled_once_and_before_its_verdict_is_asked_for(undecided, double, judge, tmp_path):
    events, stages = [], judge.backend._stages

    def noted(method):
        return lambda *arguments: events.append(method.__name__) or method(*arguments)

    sizes = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 100, "max_steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (judge, "prepare"), (judge, "submit"), (stages, "record"):
            patch.setattr(owner, name, noted(getattr(owner, name)))
        summary = train_grpo(GrpoConfig(**sizes, compile_ahead=True), str(undecided), [double.task], judge, tmp_path)
    assert events[: events.index("submit")].count("prepare") == 8
    assert events.count("record") == events.count("submit") == 2
    assert 0 < summary.history[0]["judge/correct"] == 1 - summary.history[0]["judge/wrong"]


def test_our_generation_draws_what_trls_own_does(undecided, double, judge, tmp_path):
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 100, "max_steps": 1}
    for sampler in ("uniform", "pass_rate"):
        train_grpo(GrpoConfig(**sizes, sampler=sampler), str(undecided), [double.task], judge, tmp_path / sampler)
    theirs, ours = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("uniform", "pass_rate"))
    assert ours == theirs != (undecided / "model.safetensors").read_bytes()
