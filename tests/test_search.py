"""The search finds the fastest placement, and keeps what the user set."""

import itertools
import random
from dataclasses import replace

import pytest

from fit.hardware.rig import HOST
from fit.launch import Launch
from fit.llamacpp.overrides import rules_for
from fit.memory import estimate as estimator
from fit.memory.budget import device_memory
from fit.memory.estimate import estimate
from fit.placement import Placement
from fit.request import ALL_LAYERS, Goal
from fit.speed.prediction import workload_seconds
from fit.speed.workload import workload_for
from fit.units import GIB, MIB
from gguf_tools import families
from gguf_tools.builder import build
from gguf_tools.model import Role
from tests.planning import CARDS, codes, estimated, example, random_cards, random_model, rig_of


def seconds(plan, launch=None):
    turn = workload_for(plan.job.request.goal, plan.launch.settings.n_ctx_seq)
    return workload_seconds(plan.job, launch or plan.launch, turn)


def every_placement(model, names):
    movable = [t for t in model.tensors if t.role in (Role.EXPERT, Role.FEED_FORWARD)]
    for order in (o for count in range(len(names) + 1) for o in itertools.permutations(names, count)):
        for layer_devices in itertools.combinations_with_replacement((HOST, *order), len(model.layers) + 1):
            for homes in itertools.product((HOST, *order), repeat=len(movable)):
                moved = {t.name: home for t, home in zip(movable, homes, strict=True) if home != layer_devices[t.layer]}
                yield Placement(order, layer_devices, rules_for(moved), moved)


def exhaustive_seconds(plan):
    job, settings = plan.job, replace(plan.launch.settings, prompt_cache=0, load_mode="none")
    launches = (Launch(placement, settings) for placement in every_placement(job.model, [g.name for g in job.rig.gpus]))
    for launch in sorted(launches, key=lambda launch: seconds(plan, launch)):
        if not any(use.shortfall_bytes for use in device_memory(job, launch, estimate(job, launch))):
            return seconds(plan, launch)
    raise AssertionError("nothing fits")


def small_case(seed):
    chance = random.Random(seed)
    size = families.Size(blocks=2, width=8192, feed_forward=65536, heads=64, kv_heads=8, head_size=128, vocab=32000)
    moe = replace(size, experts=64, experts_used=8, expert_width=2048)
    model = build(families.qwen3moe(moe) if seed % 2 else families.llama(size))
    cards = [(chance.choice(CARDS), int(model.size / MIB * chance.uniform(0.25, 0.9))) for _ in range(2)]
    return estimated(model, rig_of(*cards), context=8192, goal=Goal.DECODE, ubatch=128, moe_cache=0, margin=0)


@pytest.mark.parametrize("seed", range(4))
def test_it_comes_within_two_percent_of_exhaustive_search(seed, monkeypatch):
    # Both get the compute buffers that the search works with. The outline would also tell the exhaustive one that
    # the last block needs almost none, which in these models is half of the blocks.
    monkeypatch.setattr(estimator, "replayed_buffers", lambda *_: {})
    monkeypatch.setattr(estimator, "_DOUBT_OF_CARD", 0)
    plan = small_case(seed)
    assert plan.fits
    assert seconds(plan) <= 1.02 * exhaustive_seconds(plan)


@pytest.mark.parametrize("seed", range(16))
def test_more_memory_or_one_more_card_is_never_slower(seed):
    chance = random.Random(seed)
    model = random_model(chance)
    cards, goal = random_cards(chance, model), chance.choice(list(Goal))
    larger = [(cards[0][0], int(cards[0][1] * chance.choice((1.02, 1.1, 1.5)))), *cards[1:]]
    before = seconds(estimated(model, rig_of(*cards), goal=goal))
    for rig in (rig_of(*larger), rig_of(*cards, *random_cards(chance, model, 1)), rig_of(*cards, ram=512 * GIB)):
        assert seconds(estimated(model, rig, goal=goal)) <= before * 1.001


def test_a_model_that_fits_the_fast_card_stays_off_the_slow_one():
    plan = estimated(example("qwen3-30b"), rig_of(("P40", 24297), ("RTX 4090", 23600)), context=32768)
    assert plan.launch.placement.devices == ("CUDA1",)
    assert "card-unused" in codes(plan)


def test_a_slow_card_holds_experts_only():
    plan = estimated(example("gpt-oss-120b"), rig_of(("P40", 24297), ("RTX 4090", 23600)), moe_cache=0)
    placement, model = plan.launch.placement, plan.job.model
    assert {tensor.role for tensor in model.tensors if placement.device_of(tensor) == "CUDA0"} == {Role.EXPERT}
    assert placement.devices[0] == "CUDA1"


def test_the_widest_link_goes_first_when_prompts_cross_it():
    rig = rig_of(("RTX 3090", 23800), ("RTX 3090", 23800))
    rig = replace(rig, gpus=(replace(rig.gpus[0], link_gbs=4.0), rig.gpus[1]))
    assert estimated(example("qwen3-235b"), rig, goal=Goal.AGENT).launch.placement.devices[0] == "CUDA1"


def test_long_prompts_get_a_larger_ubatch_than_short_ones():
    model, rig = example("gpt-oss-120b"), rig_of(("RTX 4090", 23600))
    chat, agent = (estimated(model, rig, goal=goal).launch.settings.ubatch for goal in (Goal.CHAT, Goal.AGENT))
    assert chat == 512
    assert agent >= 2048


def test_options_that_are_set_are_kept():
    request = {"context": 12288, "parallel": 2, "ubatch": 768, "threads": 5, "cache_type": "q8_0"}
    plan = estimated(example("qwen3-235b"), rig_of(("RTX 3090", 23800)), moe_cache=3 * GIB, **request)
    settings = plan.launch.settings
    assert plan.fits
    assert (settings.n_ctx_seq, settings.n_parallel, settings.ubatch, settings.threads) == (12288, 2, 768, 5)
    assert (settings.cache_k, settings.cache_v, settings.moe_cache) == ("q8_0", "q8_0", 3 * GIB)


@pytest.mark.parametrize("layers", [10, ALL_LAYERS])
def test_cpu_moe_is_a_fixed_choice_and_the_rest_is_balanced(layers):
    plan = estimated(example("qwen3-30b"), rig_of(("RTX 4090", 23600)), cpu_moe=layers, moe_cache=0)
    for tensor in plan.job.model.tensors:
        stays = tensor.role is Role.EMBEDDING or (tensor.role is Role.EXPERT and tensor.layer < layers)
        assert (plan.launch.placement.device_of(tensor) == HOST) == stays


def test_the_three_ways_to_run_experts_are_compared():
    plan = estimated(example("deepseek-v3:IQ2_XXS"), rig_of(*[("RTX 3090", 23800)] * 3, ram=128 * GIB))
    ways = {way.name: way for way in plan.expert_ways}
    assert set(ways) == {"cpu", "stream", "cache"}
    assert ways["stream"].speed.decode_tps < ways["cpu"].speed.decode_tps
    assert [way.fits for way in ways.values() if way.chosen] == [True]


def test_a_high_measured_hit_rate_makes_the_cache_win():
    model, rig = example("qwen3-235b"), rig_of(("RTX 4090", 23600))
    assert estimated(model, rig, moe_hit_rate=0.95).launch.settings.moe_cache > GIB
    assert estimated(model, rig, moe_hit_rate=0.02).launch.settings.moe_cache == 0


def test_only_as_many_cards_are_used_as_the_engine_can_schedule():
    plan = estimated(example("kimi-k2.5"), rig_of(*[("P40", 24297)] * 18))
    assert plan.fits
    assert len(plan.launch.placement.devices) == 15


def test_an_expert_cache_larger_than_the_card_is_not_dodged():
    plan = estimated(example("qwen3-235b"), rig_of(("RTX 4090", 23600)), moe_cache=40 * GIB)
    assert not plan.fits or plan.speed.hit_rate is not None


def test_an_expert_cache_with_nothing_to_hold_is_reported():
    plan = estimated(example("qwen3-30b"), rig_of(("RTX 4090", 23600)), moe_cache=GIB)
    assert "expert-cache-unused" in codes(plan)


@pytest.mark.parametrize("cards", [[("P40", 24297)] * 8, [("GB10", 65536)]], ids=["discrete", "unified"])
def test_only_experts_are_paged_from_disk(cards):
    plan = estimated(example("kimi-k2.5"), rig_of(*cards, ram=64 * GIB), allow_disk=True)
    assert plan.fits
    assert plan.devices[-1].paged_bytes
    assert HOST not in plan.launch.placement.layer_devices


def test_nothing_is_paged_that_could_have_fitted():
    model, rig = example("qwen3-235b"), rig_of(("RTX 3090", 23800), ram=114 * GIB)
    assert estimated(model, rig, allow_disk=True).launch == estimated(model, rig).launch


def test_a_little_more_memory_does_not_tempt_a_card_to_cut_chains():
    model, others = example("kimi-linear-48b"), [("GTX 1080 Ti", 7917), ("P40", 15094)]
    rigs = (rig_of(("RTX 4090", mib), *others) for mib in range(22000, 24000, 128))
    speeds = [estimated(model, rig, context=16384, goal=Goal.DECODE).speed.decode_tps for rig in rigs]
    assert all(speed >= 0.99 * best for speed, best in zip(speeds, itertools.accumulate(speeds, max), strict=True))
