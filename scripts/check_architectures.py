"""Hold virtual cards against CUDA's own buffers, on the engine's tiny model of each architecture.

python -m scripts.check_architectures [CARD ...]
"""

import argparse
import sys

from fit.memory.breakdown import NoCountError
from gguf_tools.errors import InputError
from lab.architectures import TOLERANCE, architecture_models, largest_difference
from lab.nullcuda.load import LoadError
from runtime.engine.bindings import find_bindings
from runtime.engine.dryrun.client import DryRunner


def misses(card: str, counter: DryRunner) -> int:
    """Print each model that is not within the tolerance, and return how many there are."""
    models, count = architecture_models(), 0
    for path in models:
        try:
            difference = largest_difference(path, card, counter)
            problem = f"{difference} bytes apart" if difference > TOLERANCE else ""
        except (InputError, NoCountError, LoadError) as error:
            problem = str(error)
        if problem:
            count += 1
            print(f"  {path.stem}: {problem}", flush=True)
    print(f"{card}: {len(models) - count} of {len(models)} within {TOLERANCE} bytes")
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cards", nargs="*", metavar="CARD", default=["RTX 3090", "P40"])
    with DryRunner(find_bindings()) as counter:
        sys.exit(bool(sum(misses(card, counter) for card in parser.parse_args().cards)))


if __name__ == "__main__":
    main()
