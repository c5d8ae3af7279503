"""Pairs of a stream that are drawn before training."""

import lzma
import multiprocessing
import random
from dataclasses import replace
from itertools import islice

import pytest

from kernelloop import UserError
from kernelloop.data.stream import PairStream
from kernelloop.data.synthesis import SynthesisConfig
from kernelloop.pipeline import load_recipe, run
from kernelloop.pipeline.packing import pack, unpack
from kernelloop.sft.ahead import StoredStream
from kernelloop.sft.pretrain import PretrainConfig
from kernelloop.sft.stream import StreamBatches
from kernelloop.training import stopping


def stream_of(**keys):
    return PairStream(SynthesisConfig(prompt_style="graph", **keys), frozenset(), "library", "sm_90")


def first(count, stream, number):
    return [(pair.prompt, pair.reply) for pair in islice(stream.block(number), count)]


def test_storing_changes_no_pair_though_a_draw_gives_several(tmp_path, monkeypatch):
    stream = stream_of(families=["conv_block"], fragment_shares={"conv_block": 1})
    stored, drawn = StoredStream(stream, tmp_path), [*islice(stream.draws(0), 7)]
    assert drawn[0][0] == drawn[1][0]
    stored.draw_ahead(range(1), 1)
    assert first(7, stored, 0) == [(pair.prompt, pair.reply) for _, pair in drawn]
    assert first(1, stored, 1) == first(1, stream, 1)
    monkeypatch.delattr(PairStream, "draws")
    assert first(2, stored, 0) == [(pair.prompt, pair.reply) for _, pair in drawn[:2]]


def test_what_is_stale_or_damaged_is_never_trained_on(tmp_path, capsys):
    stream = stream_of(families=["pointwise"])
    StoredStream(stream, tmp_path).draw_ahead(range(1), 1)
    (earlier,) = tmp_path.glob("ahead/*/*")
    for other in (replace(stream, target="sm_80"), replace(stream, held_out=frozenset("a"))):
        StoredStream(other, tmp_path).say_what_is_stored()
        assert "is not used" in capsys.readouterr().err
    stored = StoredStream(replace(stream, target="sm_80"), tmp_path)
    assert "sm_80" in first(1, stored, 0)[0][0][-1]["content"]

    stored.draw_ahead(range(1), 1)
    (path,) = tmp_path.glob("ahead/*/*")
    assert path != earlier
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:99] + b"?" + whole[100:], b"", lzma.compress(b"[]")):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=r"000000\.json\.xz \(delete it"):
            first(1, stored, 0)


def test_a_stop_ends_the_drawing_at_once(tmp_path):
    before = {*multiprocessing.active_children()}
    with pytest.raises(stopping.Stopped), stopping.limited(0.3):
        StoredStream(stream_of(families=["pointwise"]), tmp_path).draw_ahead(range(50), 10**9)
    assert {*multiprocessing.active_children()} <= before and not [*tmp_path.glob("ahead/*/*")]


def test_the_blocks_that_are_drawn_ahead_cover_those_that_training_asks_for(monkeypatch):
    def draw(self, number):
        asked.add(number)
        return [[{"input_ids": [0], "labels": [0]}]] * 99

    monkeypatch.setattr(StreamBatches, "_draw", draw)
    rng = random.Random(0)
    for _ in range(100):
        size, passes, batches, repeats, lanes = (rng.randint(1, 4) for _ in range(5))
        steps, asked = rng.randint(1, 40), set()
        done, shared = rng.randrange(steps), {"block_batches": batches, "repeats": repeats}
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": passes, "max_steps": steps}
        config = PretrainConfig(dataloader_num_workers=lanes, **options, **shared)
        collate = StreamBatches(None, None, batch_size=size, lanes=lanes, max_length=1, **shared)
        for batch in range(done * passes, steps * passes):
            collate([{"number": batch * size}])
        blocks = config.blocks_after(done)
        assert asked <= {*blocks} and len(blocks) - len(asked) < 2 * lanes


@pytest.mark.slow
def test_a_prepared_run_moves_and_trains_the_weights_of_one_that_draws_as_it_goes(tmp_path, monkeypatch):
    stage = "pretrain={max_steps: 4, per_device_train_batch_size: 2, block_batches: 2, judged_sample: 2}"
    keys = ["curate.tasks=2", "curate.test_tasks=1", "judge.device=cpu", stage]
    recipe = load_recipe("smoke", [*keys, "pretrain.ahead=1"])
    run(load_recipe("smoke", keys), tmp_path / "plain", "pretrain")
    run(recipe, tmp_path / "prepared", "prepare")
    pack(recipe, tmp_path / "prepared", tmp_path / "pack")
    unpack(tmp_path / "pack", tmp_path / "moved")

    monkeypatch.delattr(PairStream, "draws")
    run(recipe, tmp_path / "moved", "pretrain")

    weights = [(tmp_path / name / "pretrain/model.safetensors").read_bytes() for name in ("plain", "moved")]
    assert weights[0] == weights[1] and not (tmp_path / "moved/pretrain/ahead").exists()
