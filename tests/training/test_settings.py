import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import trl

from kernelloop import UserError
from kernelloop.cli.train import load
from kernelloop.config import load_config
from kernelloop.pipeline import built_in, load_recipe
from kernelloop.rewards import RewardConfig
from kernelloop.rl import GrpoConfig
from kernelloop.rl import trainer as grpo
from kernelloop.sft import SftConfig
from kernelloop.sft import trainer as sft
from kernelloop.training.options import trainer_options

ROOT = Path(__file__).parents[2]
SFT, RL = ROOT / "sft/smoke.yaml", ROOT / "rl/smoke.yaml"


@pytest.mark.parametrize(("folder", "kind", "stage"), [("sft", SftConfig, sft), ("rl", GrpoConfig, grpo)])
def test_trl_accepts_every_shipped_file(folder, kind, stage, tmp_path):
    paths = list((ROOT / folder).glob("*.yaml"))
    assert len(paths) >= 2
    for path in paths:
        _, config = load(kind, path)
        assert stage.arguments(config, tmp_path, "cpu").learning_rate == config.options["learning_rate"]


@pytest.mark.parametrize("name", ["smoke", "quickstart", "mini"])
def test_trl_accepts_every_built_in_recipe(name, tmp_path):
    assert set(built_in()) == {"smoke", "quickstart", "mini"}
    recipe = load_recipe(name)
    assert not sft.arguments(recipe.sft, tmp_path, "cpu").gradient_checkpointing
    args = grpo.arguments(recipe.grpo, tmp_path, "cpu")
    assert (args.scale_rewards, args.bf16) == ("none", False)
    assert args.generation_batch_size // args.num_generations <= (recipe.curate.rl_tasks or recipe.curate.tasks)


def test_the_shipped_reward_is_the_default():
    assert load_config(RewardConfig, ROOT / "rewards/default.yaml") == RewardConfig()


@pytest.mark.parametrize(("name", "kind"), [("sft", trl.SFTConfig), ("grpo", trl.GRPOConfig)])
def test_the_keys_read_from_trls_source_are_its_fields(name, kind):
    assert set(trainer_options(name).model_fields) == {field.name for field in dataclasses.fields(kind) if field.init}


def test_flags_override_the_file():
    flags = ["--learning_rate", "1e-4", "--max-steps=7", "--lora.rank", "4", "--bf16", "--device", "cpu"]
    job, config = load(SftConfig, SFT, [*flags, "--output_dir", "2024: it's #1", "--model", "a/b"])
    assert (job.output_dir, job.model, job.judge.device, config.lora.rank) == ("2024: it's #1", "a/b", "cpu", 4)
    assert config.options.items() >= {"learning_rate": 1e-4, "max_steps": 7, "bf16": True}.items()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.learnig_rate=1", "unknown key 'sft.learnig_rate'"),
        ("sft.num_generations=4", "unknown key 'sft.num_generations'"),
        ("model.depth=3", "unknown key 'model.depth'"),
        ("grpo.reward.cap=3", "unknown key 'grpo.reward.cap'"),
        ("sft.max_steps=many", "sft.max_steps: Input should be a valid integer"),
        ("sft.learning_rate=.nan", "sft.learning_rate: Input should be a finite number"),
        ("grpo.num_generations=1", "grpo.num_generations: .* 2"),
        ("sft.save_total_limit=1", "sft.save_total_limit: .* 2"),
        ("grpo.use_transformers_continuous_batching=true", "casts the weights"),
        ("model.heads=5", "multiple of twice"),
        ("model=[1]", "expected a name"),
    ],
)
def test_a_mistake_names_its_key(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("smoke", [override])


def test_what_only_trl_can_refuse_is_one_line_too(tmp_path):
    _, config = load(GrpoConfig, RL, ["--num_generations", "3"])
    with pytest.raises(UserError, match="must be divisible by num_generations"):
        grpo.arguments(config, tmp_path, "cpu")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["-m", "kernelloop", "run", "smok", "--output", "out"], "neither a file nor a built-in recipe"),
        (["-m", "kernelloop", "run", "smoke", "--output", "out", "--set", "model=./nowhere"], "no model folder"),
        ([ROOT / "sft/train.py", "--config", SFT, "--epochs", "1"], "unknown key 'epochs'"),
        ([ROOT / "sft/train.py", "--config", SFT, "--data", "empty.jsonl"], "holds no samples"),
        ([ROOT / "rl/grpo.py", "--config", RL, "--data", "empty.jsonl"], "holds no tasks"),
        ([ROOT / "rl/grpo.py", "--config", "missing.yaml"], "cannot read missing.yaml"),
    ],
)
def test_bad_input_gets_one_line_before_torch_is_imported(command, message, tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    done = subprocess.run([sys.executable, "-X", "importtime", *command], cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines() if line.startswith("import time:")}
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("import time:"))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in line
    assert "kernelloop" in imported and "torch" not in imported
    assert [path.name for path in tmp_path.iterdir()] == ["empty.jsonl"]
