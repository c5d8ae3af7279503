import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import trl

from kernelloop import Settings, UserError
from kernelloop.cli.train import load
from kernelloop.core.config import load_config
from kernelloop.pipeline import built_in, load_recipe
from kernelloop.rewards import RewardConfig, Scorer
from kernelloop.rl import GrpoConfig
from kernelloop.rl import trainer as grpo
from kernelloop.sft import SftConfig
from kernelloop.sft import trainer as sft
from kernelloop.training import options
from kernelloop.training.config import Scratch
from kernelloop.training.options import trainer_options

ROOT = Path(__file__).parents[2]
SFT, RL = ROOT / "sft/smoke.yaml", ROOT / "rl/smoke.yaml"


@pytest.mark.parametrize(("folder", "kind", "stage"), [("sft", SftConfig, sft), ("rl", GrpoConfig, grpo)])
def test_trl_accepts_every_shipped_file(folder, kind, stage, tmp_path):
    paths = list((ROOT / folder).glob("*.yaml"))
    assert len(paths) >= 4
    for path in paths:
        _, config = load(kind, path)
        assert stage.arguments(config, tmp_path, "cpu").learning_rate == config.options["learning_rate"]


def test_the_launchers_fit_their_recipes(tmp_path):
    for script in ROOT.glob("scripts/*.sh"):
        subprocess.run(["bash", "-n", script], check=True)
    _, config = load(GrpoConfig, ROOT / "rl/qwen3-8b.yaml")
    args, text = grpo.arguments(config, tmp_path, "cpu"), (ROOT / "scripts/qwen3-8b-node.sh").read_text()
    assert (args.num_generations, 4 * args.generation_batch_size) == (16 * 3, 16 * 16 * 3)
    assert f"--max-model-len {config.max_prompt_length + args.max_completion_length} " in text
    assert f"--port {args.vllm_server_port} " in text and "--num_processes 4 " in text


def test_one_setting_asks_for_cuda_and_takes_the_engine_that_can_build_it(double, judge):
    job, config = load(GrpoConfig, RL, ["--language", "cuda", "--device", "cpu"])
    assert config.judge_settings(job.judge).engine == "live"
    ((asked,),) = grpo.prompts_for([double.task], Scorer(judge, language=config.language), Scratch())
    assert "CUDA C++" in asked["content"] and "load_inline" in asked["content"] and "Triton" not in asked["content"]
    with pytest.raises(UserError, match="needs the live engine"):
        config.judge_settings(Settings(engine="replay"))


def test_data_may_be_a_suite_whose_decoder_tasks_keep_their_sizes():
    job, _ = load(GrpoConfig, RL, ["--data", "decoder-train", "--device", "cpu"])
    assert {task.spec.dtype for task in job.tasks(None)} == {"float32"}


@pytest.mark.parametrize("name", ["smoke", "quickstart", "micro", "mini", "release"])
def test_trl_accepts_every_built_in_recipe(name, tmp_path):
    assert set(built_in()) == {"smoke", "quickstart", "micro", "mini", "release"}
    recipe = load_recipe(name)
    assert not sft.arguments(recipe.sft, tmp_path, "cpu").gradient_checkpointing
    args = grpo.arguments(recipe.grpo, tmp_path, "cpu")
    assert (args.scale_rewards, args.bf16) == ("none", False)
    assert args.generation_batch_size // args.num_generations <= (recipe.curate.rl_tasks or recipe.curate.tasks)


def test_the_shipped_reward_is_the_default():
    assert load_config(RewardConfig, ROOT / "rewards/default.yaml") == RewardConfig()


@pytest.mark.parametrize(("name", "kind"), [("sft", trl.SFTConfig), ("grpo", trl.GRPOConfig)])
def test_the_known_keys_are_trls_fields(name, kind):
    assert set(trainer_options(name).model_fields) == {field.name for field in dataclasses.fields(kind) if field.init}


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_under_other_versions_the_keys_come_from_trl_itself(name, monkeypatch, tmp_path):
    known = {key: field.annotation for key, field in trainer_options(name).model_fields.items()}
    (tmp_path / "keys.json").write_text('{"versions": {"trl": "0.1"}}')
    monkeypatch.setattr(options, "KNOWN_KEYS", tmp_path / "keys.json")
    found = {key: field.annotation for key, field in trainer_options.__wrapped__(name).model_fields.items()}
    assert found == known, "run scripts/update_trl_keys.py"


def test_flags_override_the_file():
    flags = ["--learning_rate", "1e-4", "--max-steps=7", "--lora.rank", "4", "--bf16", "--device", "cpu"]
    checks = load(GrpoConfig, RL, ["--sanitize", "--narrow-products"])[0].judge
    assert checks.sanitize and checks.narrow_products
    assert load(GrpoConfig, RL, ["--judge", "http://a:1"])[0].judge.url == "http://a:1"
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
        ("grpo.reward=kelvin", "no preset 'kelvin': give ours, autotriton, kevin"),
        ("grpo.turns=0", "grpo.turns: .* 1"),
        ("grpo={turns: 2, scale_rewards: group}", "leave-one-out"),
        ("grpo={sampler: pass_rate, log_completions: true}", "wrong prompts"),
        ("grpo.max_completion_length=null", "must be a number"),
        ("grpo.ignore_data_skip=true", "begin its data again"),
        ("sft.packing_strategy=wrapped", "cut samples"),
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
        ([ROOT / "rl/grpo.py", "--config", RL, "--data", "modelless.py"], "does not define Model"),
        ([ROOT / "rl/grpo.py", "--config", "missing.yaml"], "cannot read missing.yaml"),
    ],
)
def test_bad_input_gets_one_line_before_torch_is_imported(command, message, tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "modelless.py").write_text("def get_inputs(): ...\ndef get_init_inputs(): ...")
    done = subprocess.run([sys.executable, "-X", "importtime", *command], cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines() if line.startswith("import time:")}
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("import time:"))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in line
    assert "kernelloop" in imported and "torch" not in imported
    assert {path.name for path in tmp_path.iterdir()} == {"empty.jsonl", "modelless.py"}


def test_a_recipe_with_unknown_and_missing_keys_names_both(tmp_path):
    (tmp_path / "a.yaml").write_text("modle: x\nstf: {}\n")
    with pytest.raises(UserError, match="unknown key 'modle'; unknown key 'stf'; model: Field required"):
        load_recipe(str(tmp_path / "a.yaml"))
