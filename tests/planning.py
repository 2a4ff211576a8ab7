"""Reading a plan, in tests."""


def codes(plan):
    return {finding.code for finding in plan.findings}


def flag(argv, name):
    return argv[argv.index(name) + 1]
