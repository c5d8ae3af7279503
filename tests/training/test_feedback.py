"""Recipes with pre-training and rounds of expert iteration."""

import json
import math
import re
import shutil
from dataclasses import replace
from itertools import islice

import pytest

from kernelloop import Task, UserError
from kernelloop.core.journal import read_journal
from kernelloop.data import CurateConfig, curate
from kernelloop.data.folder import curated_rows
from kernelloop.data.records import LOCK
from kernelloop.data.stream import PairStream
from kernelloop.data.synthesis import SynthesisConfig, fresh_pairs
from kernelloop.graph.hashing import keys_of
from kernelloop.pipeline import load_recipe, run
from kernelloop.pipeline.inspection import inspect_run
from kernelloop.pipeline.pretraining import judge_sample
from kernelloop.policy import LocalModel
from kernelloop.policy.prompt import graph_prompt, style_of_prompt
from kernelloop.sandbox.service import running
from kernelloop.sft import stream as pretraining
from kernelloop.sft.stream import StreamBatches, even_batches
from kernelloop.tasks import decoder
from kernelloop.tasks.decoder.config import DENSE
from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.splits import draw_fresh, draw_tasks
from kernelloop.training.card import card_files
from kernelloop.training.card_scores import scores
from kernelloop.training.config import Scratch
from kernelloop.training.export import export
from kernelloop.training.scratch import train_tokenizer

SMALL = [
    "curate.tasks=4",
    "curate.test_tasks=1",
    "curate.prompt_style=graph",
    "pretrain={max_steps: 6, save_steps: 2, per_device_train_batch_size: 2, block_batches: 2, judged_sample: 2}",
    "sft.max_steps=2",
    "rounds={count: 2, tasks: 2, samples: 2, max_new_tokens: 8, search_budget: 1, sft: {max_steps: 1}}",
    "grpo={max_steps: 1, per_device_train_batch_size: 4, num_generations: 2, max_completion_length: 8}",
    "grpo.sampler=curriculum",
    "evaluate.max_new_tokens=8",
]


@pytest.fixture(scope="module")
def stream(judge):
    return PairStream(load_recipe("smoke").stream_config(), frozenset(), "library", judge.target)


@pytest.mark.slow
def test_the_stream_leaves_out_the_graphs_of_suites_and_tests(stream, judge, tmp_path):
    def graphs(pairs):
        found = map(keys_of, judge.graph_many(pair.task for pair in pairs))
        return [keys.matching[0] for keys in found if keys.operators > 1]

    drawn = [*islice(stream.block(0), 6)]
    (tmp_path / "suite").mkdir()
    for number, pair in enumerate(drawn):
        (tmp_path / f"suite/{number}.py").write_text(pair.task.source)
    keys = stream.config.model_dump() | {"tasks": 1, "exclude": str(tmp_path / "suite"), "dedupe": "tests"}
    curate(config := CurateConfig(**keys), judge, tmp_path / "data", ["tasks"])
    tests = {keys_of(row.stored_graph()).matching[0] for row in curated_rows(tmp_path / "data") if row.split == "test"}

    screened = PairStream.beside(config, stream.config, tmp_path / "data", judge)

    left = graphs(islice(screened.block(0), 6))
    assert graphs(drawn) and left and not {*left} & {*graphs(drawn)} and tests <= screened.held_out


def test_a_batch_follows_from_its_number_and_no_block_is_drawn_by_two_workers(stream):
    tokenizer = train_tokenizer([pair.reply for pair in islice(stream.block(0), 4)], Scratch())

    def batches(numbers):
        draw = StreamBatches(stream, tokenizer, batch_size=2, block_batches=2, lanes=2, max_length=4096)
        return [draw([{"number": 2 * number}, {"number": 2 * number + 1}])["input_ids"].tolist() for number in numbers]

    whole = batches(range(6))
    assert batches([1, 3, 5]) == whole[1::2] and batches([4, 5]) == whole[4:]
    first_block = [f"{pair.reply}<|end|>" for pair in islice(stream.block(0), 4)]
    replies = [tokenizer.decode(row).rpartition("<|assistant|>")[2] for row in [*whole[0], *whole[2]]]
    assert sorted(reply.replace("<|pad|>", "") for reply in replies) == sorted(first_block)


def test_batches_have_about_as_many_tokens_each_and_a_block_may_be_repeated(stream):
    assert even_batches([100, 90, 50, 50, 40, 40, 20, *[10] * 9], 3) == [2, 6, 16]
    assert even_batches([900, 10, 10, 10], 2) == [2, 4] and even_batches([5, 4], 2) == [1, 2]
    tokenizer = train_tokenizer([next(stream.block(0)).reply], Scratch())
    draw = StreamBatches(stream, tokenizer, batch_size=1, block_batches=2, lanes=1, max_length=4096, repeats=2)
    rows = [draw([{"number": number}])["input_ids"].tolist() for number in range(5)]
    assert sorted(rows[:2]) == sorted(rows[2:4]) and rows[0] != rows[1] and rows[4] not in rows[:4]


def test_a_stream_may_mix_sizes_and_rl_may_have_fewer_families():
    keys = {"families": ["pointwise", "softmax"], "rl_families": ["softmax"], "length": [1, 3]}
    config = SynthesisConfig(**keys, tasks=16, test_tasks=1, rl_tasks=1, size_shares={"huge": 0.5})
    assert [task.group for split, task, _ in draw_tasks(config) if split == "rl"] == ["softmax"]
    counts = [math.prod(pair.graph.inputs["x0"].shape) for pair in fresh_pairs(config, stop=12)]
    assert {"tiny" if count <= 1 << 14 else count >= 1 << 24 for count in counts} == {"tiny", True}


def test_operators_and_stages_may_be_drawn_more_often():
    def programs(**keys):
        config = SynthesisConfig(families=["conv"], length=[3, 3], size="large", **keys)
        return [draw_fresh(config, index)[1].program for index in range(40)]

    def count(pattern, drawn):
        return len(re.findall(pattern, " ".join(drawn)))

    usual = programs()
    assert programs(op_weights={"conv2d": OPS["conv2d"].weight}) == usual
    assert count("conv_transpose3d", programs(op_weights={"conv_transpose3d": 100})) > 25 > count("transpose3d", usual)
    assert (
        count("_norm", programs(stage_share=1)) > count("_norm", usual) > count("_norm", programs(stage_share=0)) == 0
    )


def test_a_stream_must_pass_at_99_percent(stream, judge, tmp_path):
    good = next(stream.block(0))
    bad = good._replace(answer=good.answer.replace("tl.store(y_ptr + i, ", "tl.store(y_ptr + i, 1 + "))
    judge_sample([good] * 99 + [bad], judge, tmp_path)
    with pytest.raises(UserError, match=r"only 98 of 99 pairs .* \(98 correct, 1 wrong\), and a stream needs 99%"):
        judge_sample([good] * 98 + [bad], judge, tmp_path)
    label = json.loads((tmp_path / "stream.json").read_text())
    assert (label["judged"], label["origin"], label["failures"][0]["answer"]) == (False, "rule-generated", bad.answer)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pretrain={}", "a stream has no end: set max_steps"),
        ("pretrain={max_steps: 1, draw: {seed: 1}}", "pretrain.draw.seed: the stream takes this from curate"),
        ("pretrain={max_steps: 1, draw: {lenght: 1}}", "pretrain.draw: unknown key 'lenght'"),
        ("midtrain={max_steps: 1}", "midtrain follows pretrain"),
        ("curate.op_weights={conv4d: 2}", "op_weights: 'conv4d' is not among ops"),
        ("rounds={sft: {lora: {}}}", "a round goes on training what SFT trained"),
    ],
)
def test_settings_that_cannot_work_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("smoke", [override])


def test_the_release_recipe_makes_a_model_that_may_ship():
    recipe = load_recipe("release")
    shape, inner = recipe.model, -(-recipe.model.width * 8 // 3 // 64) * 64
    parameters = shape.width * (shape.vocabulary + shape.layers * (4 * shape.width + 3 * inner + 2) + 1)
    assert 2 * parameters < 36 << 20 and (recipe.grpo.save_dtype, recipe.grpo.shard_megabytes) == ("float16", 15)
    assert recipe.stream_config().decoder_leave_out == recipe.curate.decoder_leave_out != ()
    assert load_recipe("release", ["midtrain.draw.families=[module]"]).stream_config("midtrain").families == ("module",)


@pytest.mark.slow
def test_every_stage_stops_and_continues_in_the_models_style(judge, tmp_path, monkeypatch):
    def go(folder, until="evaluate", *more):
        return run(load_recipe("smoke", [*SMALL, f"judge={{device: cpu, url: '{url}'}}", *more]), folder, until)

    def interrupted(self, number):
        if number == 2:
            raise KeyboardInterrupt
        return draw(self, number)

    folder, draw = tmp_path / "run", StreamBatches._draw
    with running(judge, warm_up=False) as url:
        go(folder, "curate")
        shutil.copytree(folder, tmp_path / "unbroken")
        go(tmp_path / "unbroken", "pretrain")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(pretraining.StreamBatches, "_draw", interrupted)
            go(folder)
        assert (folder / "pretrain/checkpoint-2").exists()
        go(folder, "rounds", "rounds.count=1")
        weights = "pretrain/model.safetensors"
        assert (folder / weights).read_bytes() == (tmp_path / "unbroken" / weights).read_bytes()
        with pytest.raises(UserError, match=r"rounds\.samples was 2 and is now 3.* delete \S+/rounds$"):
            go(folder, "evaluate", "rounds.samples=3")
        folder = folder.rename(tmp_path / "moved")
        report = go(folder)

    assert list(report["models"]) == ["base", "pretrain", "sft", "round 2", "grpo"]
    assert report["training"]["pretrain"]["unjudged, rule-generated pairs"] == 12
    assert LocalModel(folder / "grpo").prompt_style == "graph"
    assert {style_of_prompt(row["prompt"]) for row in read_journal(folder / "eval/samples.jsonl")} == {"graph"}
    starts = [next(read_journal(folder / name / "settings.jsonl"))["settings"]["model"] for name in ("sft", "grpo")]
    assert starts == ["../pretrain", "../rounds/2/sft"]
    tasks = []
    for data in (folder / "rounds/1/data", folder / "rounds/2/data"):
        judged, mix = [*read_journal(data / "judged.jsonl")], [*read_journal(data / "mix.jsonl")]
        assert sum(row["origin"] == "model-written" for row in judged) == 4
        assert len({row["task_id"] for row in mix}) == len(mix) == 4
        tasks.append({row["task_id"] for row in judged})
    assert not tasks[0] & tasks[1]

    (folder / "rounds/2/data" / LOCK).unlink()  # As a pack does.
    stages = {stage.name: stage for stage in inspect_run(folder).stages}
    rounds = [f"rounds/{number}/{part}" for number in (1, 2) for part in ("data", "sft")]
    assert list(stages) == ["data", "pretrain", "sft", *rounds, "grpo", "eval"]
    assert stages["pretrain"].counts == {"unjudged_pairs": 12, "in_the_judged_sample": 2, "of_those_correct": 2}
    sampled = stages["rounds/2/data"].answers["model-written"]
    assert (sampled.answers, sampled.cut_off, list(sampled.families)) == (4, 4, ["pointwise"])

    card = card_files(str(folder / "rounds/1/sft"), None, None, [])["README.md"]
    assert "style is `graph`" in card and "unjudged. Of a sample of 2, the judge accepted 2" in card
    assert "| Pre-training | 6 | 12 |" in card and "Round 1 added 2 rule-generated pairs" in card
    assert "Round 2" not in card
    assert "Its last stage was SFT" in card
    assert "Its last stage was pre-training" in card_files(str(folder / "pretrain"), None, None, [])["README.md"]


@pytest.mark.slow
def test_mid_training_goes_on_with_other_pairs_from_an_exported_pre_training(tmp_path):
    def recipe(*more):
        midtrain = SMALL[3].replace("pretrain", "midtrain").replace("max_steps: 6", "max_steps: 2")
        return load_recipe("smoke", [*SMALL, "judge.device=cpu", midtrain, *more])

    with pytest.raises(UserError, match="would repeat those very pairs"):
        recipe()
    longer, folder = "midtrain.draw={length: [3, 3]}", tmp_path / "run"
    run(recipe(longer), tmp_path / "first", "pretrain")
    export(str(tmp_path / "first/pretrain"), tmp_path / "published")
    export(str(tmp_path / "published"), folder / "pretrain")
    run(recipe(longer), folder, "prepare")
    prompts = [row["prompt"][-1]["content"] for row in read_journal(folder / "midtrain/examples.jsonl")]
    assert len(prompts) == 2 and all("\nt2 = " in prompt for prompt in prompts)

    run(recipe(longer), folder, "sft")

    assert not (folder / "pretrain/log.jsonl").exists()
    starts = [next(read_journal(folder / name / "settings.jsonl"))["settings"]["model"] for name in ("midtrain", "sft")]
    assert starts == ["../pretrain", "../midtrain"]
    assert [stage.name for stage in inspect_run(folder).stages] == ["data", "pretrain", "midtrain", "sft"]
    card = card_files(str(folder / "sft"), None, None, [])["README.md"]
    assert "| Pre-training | 6 | 12 |" in card and "| Mid-training | 2 | 4 |" in card
    assert card.count("unjudged. Of a sample of 2, the judge accepted 2") == 2
    with pytest.raises(UserError, match=r"midtrain\.max_steps was 2 and is now 3"):
        run(recipe(longer, "midtrain.max_steps=3"), folder, "sft")


def test_a_card_scores_held_out_architectures_apart_and_beside_the_writer():
    def model(*passes):
        tasks = [("gemma-2-2b", "looped"), ("gemma-2-2b", "block"), ("qwen3-8b", "layer")]
        best = {a + r: {"architecture": a, "rung": r, "correct": p} for (a, r), p in zip(tasks, passes, strict=True)}
        score = {"tasks": 3, "correct": sum(passes) / 3, "speedup": None}
        return score | {"groups": {"looped": score}, "best": best}

    report = {"protocol": "kernelloop", "policy": "library", "gpu": None}
    text = "\n".join(scores(report | {"models": {"writer": model(1, 1, 1), "m": model(0, 1, 0)}}, ["gemma-2"]))
    assert "| m | near | 2 | 50.0% |\n| m | far | 1 | 0.0% |" in text
    assert "| writer | looped | 3 | 100.0% | - | - |\n| m | looped | 3 | 33.3%" in text


def test_a_graph_prompt_has_no_detach_and_no_endless_slice(judge, double):
    task = Task("noisy", double.task.source.replace("x * 2.0", "x.detach()[:, 1:] * torch.arange(15)"))
    prompt = graph_prompt(judge.graph(task), policy="library", target=judge.target)[0]["content"]
    assert "slice(x0, dim=1, start=1): float32[4, 15]" in prompt and "detach" not in prompt


@pytest.mark.slow
def test_a_stack_of_40_layers_folds_into_one_loop(judge):
    spec = decoder.Spec("stack", replace(DENSE[0].tiny(), layers=40), context=24, dtype="float32")
    prompt = graph_prompt(judge.graph(spec.task), policy="library", target=judge.target)[0]["content"]
    assert re.findall(r"for i in range\((\d+)\)", prompt) == ["40"]
