"""Record the plans of varied jobs, or compare them with a record: python -m scripts.compare_plans FILE

A move or a rename must change none of them. It uses only the public API, so it can record an earlier commit too.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rigfit

JOBS = 54
MODELS = (
    "llama-3-8b",
    "llama-3.3-70b",
    "gemma-3-27b",
    "qwen3-30b",
    "qwen3-235b",
    "gpt-oss-20b",
    "gpt-oss-120b",
    "kimi-linear-48b",
    "deepseek-v3:IQ2_XXS",
    "kimi-k2.5",
)
RIGS = (
    ["RTX 3060"],
    ["RTX 4090"],
    ["2xRTX 3090"],
    ["RTX 4090", "P40"],
    ["2xP40", "RTX 3090"],
    ["3xP100"],
    ["8xP40"],
    ["GH200"],
    ["M2 Ultra 128GB"],
)
OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"goal": "agent"},
    {"goal": "decode", "ctx": "32k"},
    {"goal": "prefill"},
    {"cache_type": "q8_0", "ctx": "64k"},
    {"parallel": 4, "ctx": "4k"},
    {"allow_disk": True, "ram": "64GB"},
    {"ubatch": 256, "moe_cache": 0},
)


def jobs() -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for number in range(JOBS):
        model = MODELS[number % len(MODELS)]
        yield {"model": f"example:{model}", "gpus": chance.choice(RIGS), "ram": "384GB"} | chance.choice(OPTIONS)


def describe_change(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Return the keys that differ, and the new speeds as multiples of the old."""
    keys = [key for key in before if before[key] != after.get(key)]
    decode = after["speed"]["decode_tps"] / before["speed"]["decode_tps"]
    prefill = after["speed"]["prefill_tps"] / before["speed"]["prefill_tps"]
    return f"decode {decode:.3f}, prefill {prefill:.3f}: {', '.join(keys)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="written if it is missing, and else compared with")
    parser.add_argument("--verify", action="store_true", help="have the engine count each plan")
    given = parser.parse_args()
    plans = {json.dumps(job): rigfit.plan(**job, verify=given.verify).to_dict() for job in jobs()}
    text = json.dumps(plans)
    if not given.file.exists():
        given.file.write_text(text, encoding="utf-8")
        return
    before, after = json.loads(given.file.read_text(encoding="utf-8")), json.loads(text)
    changed = [job for job in before if before[job] != after[job]]
    for job in changed:
        print(job, describe_change(before[job], after[job]), sep="\n    ")
    print(f"{len(changed)} of {len(before)} plans changed.")
    raise SystemExit(bool(changed))


if __name__ == "__main__":
    main()
