"""Reading a plan, in tests."""

from lab.jobs import CARDS, estimated, example, random_cards, random_model, rig_of

__all__ = ["CARDS", "codes", "estimated", "example", "flag", "random_cards", "random_model", "rig_of"]


def codes(plan):
    return {finding.code for finding in plan.findings}


def flag(argv, name):
    return argv[argv.index(name) + 1]
