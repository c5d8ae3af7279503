import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from kernelloop.core.errors import UserError
from kernelloop.tasks import decoder
from kernelloop.tasks.decoder.config import DENSE, WIDE
from kernelloop.tasks.decoder.invented import one_task
from kernelloop.tasks.decoder.reading import read_config
from kernelloop.tasks.decoder.spec import KINDS, RUNGS
from kernelloop.tasks.decoder.suites import COPIES, H100_BYTES
from kernelloop.tasks.suite import load_suite
from kernelloop.tasks.synthesis import decoding
from kernelloop.tasks.synthesis.config import SynthesisConfig

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def on_meta(spec):
    names = {}
    exec(spec.task.source, names)
    with torch.device("meta"):
        return names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()


def shapes(spec):
    model, inputs = on_meta(spec)
    return tuple(tensor.shape for tensor in [*model.state_dict().values(), *inputs])


@pytest.mark.parametrize("size", ["full", "tiny"])
def test_the_suite_has_every_kind_and_no_task_twice(size):
    specs = decoder.suite(size)
    assert len({spec.task.name for spec in specs}) == len({spec.task.source for spec in specs}) == len(specs) == 51
    assert {spec.kind for spec in specs} == set(KINDS)
    assert not any(spec.task.problem() for spec in specs)
    for kind in "attention", "layer", "stack":
        loads = [(spec.batch, spec.context) for spec in specs if spec.kind == kind]
        assert [len(set(column)) for column in zip(*loads, strict=True)] == [2, 2]


def test_full_size_references_need_no_values_and_hold_the_stated_bytes():
    """What runs on meta tensors never asks the device for a value, as a CUDA graph requires."""
    for spec in {spec.kind: spec for spec in reversed(decoder.suite())}.values():
        model, inputs = on_meta(spec)
        model(*inputs)
        held = sum(tensor.nbytes for tensor in [*model.state_dict().values(), *inputs])
        assert held == pytest.approx(spec.nbytes, rel=0.01, abs=600_000), spec.task.name


def test_every_tiny_task_is_admitted(judge):
    assert [found for found in judge.admit_many(load_suite("decoder", size="tiny")) if not found.admitted] == []


@pytest.mark.parametrize("size", ["full", "tiny"])
def test_training_tasks_never_have_the_shapes_of_the_suite(size):
    specs = decoder.training(102, size, seed=1)
    assert specs == decoder.training(102, size, seed=1) != decoder.training(102, size, seed=2)
    assert len({spec.task.source for spec in specs}) == 102
    assert {spec.kind for spec in specs} == set(KINDS)
    assert {*map(shapes, specs)}.isdisjoint(map(shapes, decoder.suite(size)))


def test_configs_are_read_as_old_and_new_transformers_write_them(tmp_path):
    (tmp_path / "Old One.json").write_text(json.dumps(LLAMA))
    assert read_config(tmp_path / "Old One.json", 4096) == replace(DENSE[0], name="old-one")
    transformers.AutoConfig.for_model(**json.loads(json.dumps(LLAMA))).save_pretrained(tmp_path / "new")
    assert read_config(tmp_path / "new", 4096) == replace(DENSE[0], name="new")
    sizes = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    transformers.Qwen3Config(**sizes, num_key_value_heads=8, rope_theta=1e6).save_pretrained(tmp_path / "qwen")
    assert read_config(tmp_path / "qwen", 4096) == replace(DENSE[2], name="qwen")
    assert len(load_suite("decoder", model_config=tmp_path / "qwen")) == 30


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"model_type": ["llama"]}, "model_type is"),
        ({"hidden_act": "relu2"}, "activation is 'relu2'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config .'awq'"),
        ({"head_dim": 512}, "head_dim is 512"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "only some of its layers"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "not causal"),
        ({"num_key_value_heads": 5}, "do not divide"),
        ({"num_key_value_heads": 1}, "more than 16 heads"),
        ({"rope_scaling": {"type": "spiral"}}, "RoPE scaling is 'spiral'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE changes past 2,048"),
        ({"hidden_size": -1}, "hidden_size: Input should be greater than 0"),
        ({"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}, "does not fit the card"),
    ],
)
def test_a_config_is_refused_with_the_reason(tmp_path, change, reason):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    with pytest.raises(UserError, match=reason):
        load_suite("decoder", model_config=tmp_path)


@pytest.mark.parametrize(
    ("change", "features"),
    [
        ({"hidden_act": "gelu"}, {"activation": "gelu"}),
        ({"attention_bias": True}, {"qkv_bias": True, "out_bias": True}),
        ({"model_type": "mistral", "sliding_window": 1024}, {"window": 1024}),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {"slowdown": (4.0,)}),
        ({"model_type": "phi3", "rope_scaling": None, "partial_rotary_factor": 0.5}, {"rotary_share": 0.5}),
        ({"sliding_window": 8, "logits_scaling": 2, "final_logit_softcapping": 5.0}, {}),  # Llama's code reads none.
    ],
)
def test_a_config_gives_the_features_that_its_model_has(tmp_path, change, features):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    assert read_config(tmp_path, 4096).features == decoder.Features(**features)


def test_the_wide_suite_has_every_rung_for_each_architecture():
    specs = decoder.wide()
    assert len({task.name for task in load_suite("decoder-wide")}) == len(specs)
    for config in WIDE:
        assert {spec.rung for spec in specs if spec.config == config} == set(RUNGS)
    for spec in specs:
        if spec.rung == "looped":
            model, inputs = on_meta(spec)
            held = sum(tensor.nbytes for tensor in [*model.state_dict().values(), *inputs])
            assert held == pytest.approx(spec.nbytes, rel=0.01), spec.task.name
            assert spec.traffic <= spec.nbytes < H100_BYTES / COPIES
            assert spec.at_other_depth().answer == spec.answer


def test_an_answer_has_only_the_features_of_its_model():
    plain, gemma = (decoder.Spec("stack", config).answer for config in (DENSE[0], WIDE[2]))
    for name in "soft_cap", "WINDOW", "post_norm":
        assert name in gemma and name not in plain
    assert not any(name in plain + gemma for name in ("ARCH", "EXPERTS", "quantised", "bias", "head_item"))


def test_drawn_features_leave_out_the_combinations_that_are_named():
    def normed_only_after(specs):
        return [spec for spec in specs if spec.config.features.post_norm and not spec.config.features.pre_norm]

    drawn = decoder.training(40, "tiny", features=True)
    assert len({spec.config.features.combination for spec in drawn}) > 35
    assert any(spec.config.features.qkv_bias for spec in drawn)
    kept = decoder.training(40, "tiny", features=True, leave_out=["qwen2", "olmo", "llama"])
    assert all(spec.config.features.combination or spec.config.qk_norm for spec in kept)
    assert not any(spec.config.features.qkv_bias for spec in kept)
    assert normed_only_after(kept) and not any(spec.variant.wide_norms for spec in normed_only_after(kept))
    with pytest.raises(UserError, match="the architectures are llama"):
        load_suite("decoder-train", leave_out=["gpt"])


def test_drawn_models_vary_too_much_to_be_recalled_and_have_no_suites_widths():
    rng = random.Random(0)
    drawn = [one_task(rng, "stack", "drawn", "full", True, []) for _ in range(300)]
    assert len({spec.config.features.score_cap for spec in drawn}) > 20
    assert len({spec.config.features.window for spec in drawn}) > 20
    assert sum(not spec.config.features.combination for spec in drawn) > 50
    assert {spec.config.hidden for spec in drawn}.isdisjoint(config.hidden for config in (*DENSE, *WIDE))
    assert max(spec.nbytes for spec in drawn) <= 4 << 30


def test_a_synthesised_task_gets_the_answer_for_its_own_features():
    for spec in *decoder.training(17), *decoder.training(18, "tiny", features=True):
        assert decoding.reply(decoding.program_of(spec))[1] == spec.answer
    assert decoding.reply("decoder:stack_head")[1] == decoder.Spec("stack_head", DENSE[0]).answer
    assert "qk_gains" in decoding.reply("decoder:qkv", qk_norm=True)[1]
    assert "qk_gains" not in decoding.reply("decoder:qkv")[1]


def test_the_card_decides_what_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert load_suite("decoder", model_config=tmp_path, gpu_memory=24e9)
    with pytest.raises(UserError, match=r"holds 3\.0 GB.* the card has 8 GB"):
        load_suite("decoder", model_config=tmp_path, gpu_memory=8e9)


@pytest.mark.parametrize(
    ("options", "reason"), [({"size": "tiny"}, "--size is for"), ({"model_config": "x"}, "--model-config is for")]
)
def test_other_suites_refuse_the_decoder_options(tmp_path, options, reason):
    with pytest.raises(UserError, match=reason):
        load_suite(tmp_path, **options)


def test_making_tasks_and_answers_imports_no_torch():
    code = "from kernelloop.tasks import decoder; import sys; [(s.task, s.answer) for s in decoder.suite()]"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; print('torch' in sys.modules)"]) == b"False\n"


def test_the_synthesiser_draws_features_but_not_all_of_an_architecture_left_out():
    def drawn(**keys):
        config = SynthesisConfig(decoder_features=True, **keys)
        return [decoding.draw(random.Random(seed), config).config.features for seed in range(40)]

    assert any(features.qkv_bias for features in drawn())
    left = drawn(decoder_leave_out=["qwen2.5"])
    assert not any(features.qkv_bias for features in left) and any(features.window for features in left)
    with pytest.raises(ValueError, match="decoder_leave_out: cannot leave out 'gema'"):
        SynthesisConfig(decoder_leave_out=["gema"])


def test_a_drawn_recurrent_task_has_heads_that_its_answer_can_tile():
    rng = random.Random(0)
    assert {one_task(rng, "recurrent", "drawn", "full", True, []).config.head_dim for _ in range(60)} == {64, 128, 256}
