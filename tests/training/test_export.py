import json
import subprocess
import sys

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelloop import UserError
from kernelloop.policy.checkpoint import SHIPPED, located
from kernelloop.sft import SftConfig, train_sft
from kernelloop.training.card import UNSCORED, card_files
from kernelloop.training.export import export


def test_an_adapter_is_merged_into_a_plain_model_with_a_card(undecided, samples, tmp_path):
    adapter, out, report = tmp_path / "adapter", tmp_path / "out", tmp_path / "report.json"
    train_sft(SftConfig(max_steps=3, learning_rate=1e-2, lora={"rank": 2}), str(undecided), samples, adapter, "cpu")
    scores = {f"{tmp_path}/a|<b>": {"tasks": 4, "correct": 0.75, "speedup": None}}
    report.write_text(json.dumps({"suite": "s", "protocol": "p", "policy": "q", "gpu": None, "models": scores}))

    export(str(adapter), out, licence="mit", report=report)

    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(
        [{"role": "user", "content": "x"}], return_tensors="pt"
    )
    merged, base = (AutoModelForCausalLM.from_pretrained(name)(ids["input_ids"]).logits for name in (out, undecided))
    torch.testing.assert_close(
        merged, AutoPeftModelForCausalLM.from_pretrained(adapter)(ids["input_ids"]).logits, atol=1e-4, rtol=0
    )
    assert not torch.allclose(merged, base, atol=1e-2)
    card = (out / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["license"] == "mit"
    assert r"| a\|\<b\> | all | 4 | 75.0% | - | - |" in card and "SFT: 3 steps" in card
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in out.iterdir())
    with pytest.raises(UserError, match="is there already"):
        export(str(adapter), out)


def test_a_bad_report_is_refused_before_anything_is_written(undecided, tmp_path):
    (tmp_path / "report.json").write_text("[]")
    with pytest.raises(UserError, match=r"is not a report\.json"):
        export(str(undecided), tmp_path / "out", report=tmp_path / "report.json")
    assert not (tmp_path / "out").exists()


def test_an_exported_model_keeps_its_card_and_gains_scores(tmp_path):
    def card(folder, **given):
        return card_files(str(folder), None, given.get("licence"), given.get("reports", []))["README.md"]

    best = {"a": {"architecture": "olmo-2-1b", "rung": "layer", "correct": 1, "over_compile": 4.0}}
    best |= {"b": {"over_compile": 1.0}, "c": {"over_compile": None}}
    scores = {"m": {"tasks": 1, "correct": 1, "speedup": None, "best": best, "looped": 0.5}}
    report, shipped = tmp_path / "report.json", located(SHIPPED)
    report.write_text(json.dumps({"suite": "s", "protocol": "p", "policy": "q", "gpu": None, "models": scores}))

    before, after = card(shipped), card(shipped, reports=[report, report])

    assert after.startswith(before.partition(UNSCORED)[0]) and UNSCORED not in after
    assert after.count("## Scores on s\n") == 1 and "| m | far | 1 | 100.0% |" in after
    assert "m: 50% of the looped rung is answered with a looped kernel, and 2 answers are 2.00x as fast as" in after
    assert card(shipped, licence="mit") == before.replace('"apache-2.0"', '"mit"') != before


@pytest.mark.slow
def test_a_whole_model_is_exported_without_the_train_extra(undecided, tmp_path):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['accelerate', 'peft', 'trl', 'datasets']))"
    program = f"{blocked}; from kernelloop.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "export", undecided, "--output", tmp_path / "out"], check=True)
    assert (tmp_path / "out/model.safetensors").exists()
