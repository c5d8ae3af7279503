"""The looped kernel against transformers, on small random models of each type."""

import copy
from dataclasses import replace

import pytest
import torch

from kernelloop import UserError
from kernelloop.compiler.decoder import LoopSchedule
from kernelloop.inference.generation import Decoding, LoopedModel
from kernelloop.inference.generation.quantise import Dequantised, quantise
from kernelloop.inference.generation.tuning import SavedSchedule, climb
from kernelloop.tasks.decoder.reading import describe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT = [7, 140, 3, 99, 25, 61, 18, 120, 42]
UNEVEN = [PROMPT, [5], [(17 * index) % 150 for index in range(70)]]
STEPS = 3


def greedy(model, prompt, steps=STEPS):
    """The tokens and the logits of transformers' own `generate`."""
    given = torch.tensor([prompt], device=model.device)
    made = model.generate(
        given, max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return tuple(made.sequences[0, len(prompt) :].tolist()), torch.cat(made.logits)


def assert_follows(looped, reference, prompts, tolerance=2e-4):
    """Step by step along the reference's tokens, which must be the kernel's too, where it is exact enough to tell."""
    tokens, logits = zip(*(greedy(reference, prompt) for prompt in prompts), strict=True)
    step = looped.prefill(prompts, Decoding(max_new_tokens=STEPS), set())
    token = [prompt[-1] for prompt in prompts]
    for index in range(STEPS):
        given = torch.tensor(token, device=looped.device)
        step(given, chosen := torch.empty_like(given))
        expected = torch.stack([own[index] for own in logits]).to(looped.device)
        torch.testing.assert_close(step.logits, expected, rtol=tolerance, atol=tolerance)
        token = [own[index] for own in tokens]
        assert chosen.tolist() == (token if tolerance < 1e-3 else step.logits.argmax(-1).tolist())


@pytest.mark.parametrize("device", DEVICES)
def test_each_type_gives_the_logits_and_the_tokens_of_transformers(small_model, model_type, device):
    reference = small_model(model_type)
    model = copy.deepcopy(reference)
    model.set_attn_implementation("sdpa")  # As it loads by default.
    assert_follows(LoopedModel(model, device=device), reference, [PROMPT])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_heads_of_any_even_size(small_model, device):
    reference = small_model("qwen3", num_hidden_layers=1, hidden_size=20, head_dim=6, num_key_value_heads=1)
    assert_follows(LoopedModel(copy.deepcopy(reference), device=device), reference, UNEVEN[:2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe"])
def test_the_schedule_of_a_gpu_at_batch_1(small_model, kind):
    model = small_model(kind, hidden_size=272, head_dim=64)
    schedule = replace(describe(model).first_schedule(1, "bfloat16"), programs_per_sm=1)
    assert schedule.late_merge and schedule.parts > 1
    assert_follows(LoopedModel(copy.deepcopy(model), schedule=schedule), model, UNEVEN[2:])


@pytest.mark.gpu
@pytest.mark.parametrize("prompts", [[PROMPT], UNEVEN], ids=["one", "uneven"])
def test_each_type_in_bfloat16_with_full_size_tiles(small_model, model_type, prompts):
    keys = {"hidden_size": 1152, "intermediate_size": 1280, "head_dim": 64, "vocab_size": 3000}
    if model_type == "phi3":
        keys |= {"num_attention_heads": 12, "head_dim": 96, "rope_parameters": {"partial_rotary_factor": 0.75}}
    if model_type in ("mixtral", "qwen3_moe"):  # All are chosen, so that rounding cannot change which.
        keys |= {"num_experts_per_tok": 3 if model_type == "mixtral" else 6}
    model = small_model(model_type, **keys).to(torch.bfloat16)
    reference = copy.deepcopy(model).float()
    assert_follows(LoopedModel(model, device="cuda"), reference, prompts, tolerance=0.1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "weights", "prompts"),
    [("olmo2", "int8", [PROMPT]), ("llama", "int4", UNEVEN), ("qwen3_moe", "int4", UNEVEN[:2])],
)
@pytest.mark.slow
def test_quantised_weights_give_what_transformers_makes_of_them(small_model, kind, weights, prompts, device):
    model = small_model(kind, hidden_size=256 if weights == "int4" else 80)
    looped = LoopedModel(model, weights=weights, device=device, schedule=LoopSchedule(16, 64, 64, 128, 2, 4, 1))
    assert_follows(looped, model, prompts)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.008), (4, 0.105)])
def test_quantising_loses_no_more_than_its_bits_must(bits, error):
    weight = torch.randn(2, 64, 256, generator=torch.manual_seed(0))
    weight[0, 0] = 0
    levels, scales = quantise(weight, bits)
    assert levels.nbytes == weight.numel() * bits // 8
    assert (Dequantised(levels, scales)(None) - weight).norm() / weight.norm() < error


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_prompts_of_different_lengths_each_stop_by_themselves(small_model, device):
    model = small_model("gemma3_text", tie_word_embeddings=False)
    expected = [greedy(model, prompt)[0] for prompt in UNEVEN]
    stop = expected[1][0]
    assert stop not in expected[0] + expected[2]
    model.generation_config.eos_token_id = stop
    made = LoopedModel(model, device=device).generate(UNEVEN, max_new_tokens=STEPS)
    assert [own.token_ids for own in made] == [expected[0], (stop,), expected[2]]
    assert [own.stopped for own in made] == [False, True, False]


@pytest.mark.parametrize("device", DEVICES)
def test_there_is_one_copy_of_the_weights_and_the_model_still_works(small_model, device, tmp_path):
    model = small_model("llama").to(device)
    before, expected = copy.deepcopy(model.state_dict()), greedy(model, PROMPT)[0]
    step = LoopedModel(model).prefill([PROMPT], Decoding(), set())
    ours = {weight.untyped_storage().data_ptr() for name, weight in step.named_parameters() if name != "rope"}
    assert {weight.untyped_storage().data_ptr() for weight in model.parameters()} == ours
    assert greedy(model, PROMPT)[0] == expected
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).to(device).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_samples_follow_the_softmax_within_the_nucleus(small_model, device):
    """With layers that add nothing, and one embedding for all tokens, every step's logits are alike."""
    model = small_model("mistral", num_hidden_layers=1, hidden_size=32, intermediate_size=16, num_attention_heads=2)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.fill_(1)
    model.model.norm.weight.fill_(1)
    shares = torch.full([150], 0.2 / 147)
    shares[[140, 3, 70]] = torch.tensor([0.5, 0.2, 0.1])
    model.lm_head.weight[:] = shares.log()[:, None] * 0.5 / 32
    looped, steps = LoopedModel(model, device=device), 12 if device == "cpu" else 400

    def draw(count=steps, **options):
        made = looped.generate([[1]] * 8, max_new_tokens=count, temperature=0.5, **options)
        return torch.tensor([own.token_ids for own in made])

    tokens = draw(top_p=0.75)
    assert set(tokens.unique().tolist()) == {140, 3, 70}
    counted = tokens.flatten().bincount(minlength=150)[[140, 3, 70]] / tokens.numel()
    torch.testing.assert_close(counted, shares[[140, 3, 70]] / 0.8, rtol=0, atol=1.5 * tokens.numel() ** -0.5)
    assert torch.equal(draw(2, top_p=0.75), tokens[:, :2])
    assert not torch.equal(draw(2, top_p=0.75, seed=1), tokens[:, :2])
    assert draw(2, top_p=0.4).unique().tolist() == [140]
    free = draw(4)
    within = torch.isin(free, torch.tensor([140, 3, 70]))
    assert not within.all()
    assert torch.equal(free[within], tokens[:, :4][within])  # Top-p changes only the samples that it must.


def test_the_search_climbs_to_the_fastest_schedule_and_times_each_once():
    goal, timed = LoopSchedule(64, 64, 64, 256, 8, late_merge=True), []

    def rate(schedule):
        timed.append(schedule)
        return 1 + sum(value == getattr(goal, name) for name, value in vars(schedule).items())

    best, rates = climb(LoopSchedule(), rate, rounds=9)
    assert best == goal and list(rates) == timed


def test_a_saved_schedule_is_found_only_for_its_own_load(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELLOOP_CACHE", str(tmp_path))
    SavedSchedule("model", 1).write(found := LoopSchedule(columns=256, late_merge=True))
    assert (SavedSchedule("model", 1).read(), SavedSchedule("model", 8).read()) == (found, None)


@pytest.mark.gpu
def test_a_tuned_schedule_is_used_by_the_next_model(small_model, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELLOOP_CACHE", str(tmp_path))
    other = LoopSchedule(16, 16, 16, 128, late_merge=True)
    monkeypatch.setattr(LoopSchedule, "neighbours", lambda _: [other])
    monkeypatch.setattr("kernelloop.inference.generation.tuning.NOISE", -1)  # So that it moves, and does not stop.
    rates = LoopedModel(small_model("llama"), device="cuda").tune([PROMPT], rounds=1, max_new_tokens=STEPS)
    assert len(rates) == 2 and min(rates.values()) > 0
    looped = LoopedModel(small_model("llama"), device="cuda")
    assert looped.prefill([PROMPT], Decoding(), set()).columns == max(rates, key=rates.get).columns
    assert_follows(looped, small_model("llama"), [PROMPT])


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.register_forward_hook(lambda *call: -call[2]),
        lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    ],
    ids=["hook", "part", "constant"],
)
def test_a_change_that_the_kernel_would_not_follow_is_refused(small_model, change):
    looped = LoopedModel(model := small_model("llama"))
    change(model.model.layers[-1])
    with pytest.raises(UserError, match="make a new LoopedModel"):
        looped.generate([PROMPT])
    with pytest.raises(UserError, match="was changed, or has a hook"):
        LoopedModel(model)


def test_train_mode_and_transformers_own_hooks_change_nothing_but_replaced_weights_are_refused(small_model):
    looped = LoopedModel(model := small_model("llama", attention_dropout=0.9))
    model(torch.tensor([PROMPT]), output_hidden_states=True)
    expected = greedy(model, PROMPT, 1)[0]
    model.train()
    assert looped.generate([PROMPT], max_new_tokens=1)[0].token_ids == expected and model.training
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with pytest.raises(UserError, match="weights have moved"):
        looped.generate([PROMPT])
