"""Send the same generated requests to both engines: python -m scripts.bench_requests

The goal is no crash, no hang, and either an answer or OpenAI's error body. A server that ends is started again.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

from lab import built
from lab.outcomes import Outcome, outcome_of
from lab.requests import Request, generated_requests
from scripts.bench_serve import rigfit_serve

_PATIENCE_S = 120
_FAULTS = (Outcome.CRASHED, Outcome.HUNG, Outcome.MALFORMED)


def outcomes_on(options: Sequence[str], requests: Sequence[Request]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    while len(outcomes) < len(requests):
        with rigfit_serve(options) as client:
            client.timeout = _PATIENCE_S
            client.headers["Connection"] = "close"  # so that a dropped connection means that the server has gone
            for request in requests[len(outcomes) :]:
                outcomes.append(outcome_of(client, request))
                if outcomes[-1] in (Outcome.CRASHED, Outcome.HUNG):
                    break
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="Default: a tiny one from the lab.")
    parser.add_argument("--differences", action="store_true", help="Show each request that only one engine answers.")
    arguments = parser.parse_args()
    requests = list(generated_requests(arguments.seed, arguments.count))
    common = (arguments.model or str(built.tiny_model("plain")), "--ctx", "512", "--threads", "1", "--gpu", "none")
    python = outcomes_on((*common, "--engine", "python"), requests)
    server = outcomes_on((*common, "--llama-server", str(built.llama_server())), requests)

    print("| llama-cpp-python | llama-server | Requests |\n|---|---|---|")
    for (ours, theirs), count in Counter(zip(python, server, strict=True)).most_common():
        print(f"| {ours} | {theirs} | {count} |")
    faults = 0
    for request, *both in zip(requests, python, server, strict=True):
        answers = both.count(Outcome.ANSWERED)
        faulty = any(outcome in _FAULTS for outcome in both) or (request.well_formed and answers < 2)
        if faulty:
            faults += 1
        if faulty or (arguments.differences and answers == 1):
            print(*both, request.route, request.body[:400].decode(errors="replace"))
    print(f"{faults} of {len(requests)} requests met a fault.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
