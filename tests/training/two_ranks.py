"""What `test_ranks.py` starts on two ranks: each way of training in turn, since starting a rank is the slow part."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from trl import GRPOTrainer

from kernelloop import Judge, Settings, Task
from kernelloop.cli.train import sft
from kernelloop.core.errors import JudgeOutage
from kernelloop.rewards import scoring
from kernelloop.rl import GrpoConfig, train_grpo

model, samples, task, out = sys.argv[1:5]
rank, found, train = int(os.environ["RANK"]), {}, GRPOTrainer.train
SIZES = {"per_device_train_batch_size": 4, "num_generations": 8, "max_completion_length": 100, "temperature": 0.6}
RUNS = {
    "ddp": {},
    "ddp_lora": {
        "lora": {"rank": 2},
        "sampler": "pass_rate",
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_data": task,
    },
    "fsdp": {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}},
    "fsdp_lora": {"fsdp": True, "lora": {"rank": 2}, "turns": 2},
}


def watched(trainer, **options):
    try:
        return train(trainer, **options)
    finally:
        weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        found[name]["sharded"] = all(hasattr(weight, "placements") for weight in weights)
        whole = (weight.full_tensor() if found[name]["sharded"] else weight for weight in weights)
        found[name]["sum"] = sum(weight.detach().double().abs().sum().item() for weight in whole)
        found[name]["optimiser_steps"] = sorted({int(state["step"]) for state in trainer.optimizer.state.values()})


def away_after_one_step(*pair):
    if (folder / "rollouts/step-000000.jsonl").exists():
        raise JudgeOutage("the judge is away")
    return Judge.submit(judge, *pair)


GRPOTrainer.train = watched
scoring.REMEMBERED = 0  # This model has two answers, and its second batch must need the judge.
with Judge(Settings(device="cpu")) if rank == 0 else nullcontext() as judge:
    for name in sys.argv[5:] or RUNS:
        config, folder = GrpoConfig(**SIZES | RUNS[name], max_steps=2, learning_rate=1e-4), Path(out) / name
        found[name] = {}
        if judge:
            judge.submit = away_after_one_step
        try:
            train_grpo(config, model, [Task.load(task)], judge, folder, "cpu")
        except JudgeOutage as error:
            found[name]["outage"] = str(error)
        if judge:
            del judge.submit
        train_grpo(config, model, [Task.load(task)], judge, folder, "cpu")

flags = {"model": model, "data": samples, "output_dir": f"{out}/sft", "device": "cpu", "save_dtype": "bfloat16"}
flags |= {"fsdp": "true", "muon": "false", "max_steps": 2, "per_device_train_batch_size": 1, "warmup_steps": 0}
flags |= {"eval_strategy": "steps", "eval_steps": 1, "eval_data": samples, "save_steps": 1}
flags |= {"fsdp_config": "{state_dict_type: SHARDED_STATE_DICT}", "gradient_accumulation_steps": 2}
sft([f"--config={Path(__file__).parents[2]}/sft/smoke.yaml", *(f"--{key}={value}" for key, value in flags.items())])
Path(out, f"rank{rank}.json").write_text(json.dumps(found))
