"""The work that each goal makes fast."""

from dataclasses import dataclass

from fit.request import Goal
from fit.units import GIB

# The speed model is fitted to models of gigabytes. For much smaller ones the time is all fixed costs, which it knows
# too roughly to leave a card idle over them. So up to this much of a token is given for keeping them on the cards.
_BENEFIT_OF_THE_DOUBT_S = 0.003
_SMALL_MODEL_BYTES = GIB


@dataclass(frozen=True)
class Workload:
    prompt: int  # tokens read
    reply: int  # tokens written
    depth: int  # tokens already in the context
    prompt_weight: float = 1.0

    def seconds(self, decode: float, prefill: float) -> float:
        """Return the turn's time from the time that each written and each read token takes."""
        return self.reply * decode + self.prompt_weight * self.prompt * prefill

    def handicap(self, model_bytes: int) -> float:
        """Return the seconds that the search adds for each byte of a small model that is not on a local card."""
        smallness = max(0.0, 1 - model_bytes / _SMALL_MODEL_BYTES)
        return self.seconds(_BENEFIT_OF_THE_DOUBT_S, _BENEFIT_OF_THE_DOUBT_S / 10) * smallness / max(1, model_bytes)


_WORKLOADS = {
    Goal.CHAT: Workload(200, 400, 4096),
    Goal.AGENT: Workload(4096, 400, 32768),
    Goal.DECODE: Workload(512, 400, 16384, prompt_weight=1e-5),  # the prompt only breaks ties
    Goal.PREFILL: Workload(8192, 1, 4096),  # the time to the first token
}
_DEFAULT_CONTEXT = {Goal.AGENT: 65536, Goal.PREFILL: 16384}


def workload_for(goal: Goal, context: int) -> Workload:
    turn = _WORKLOADS[goal]
    return Workload(min(turn.prompt, context), turn.reply, min(turn.depth, context // 2), turn.prompt_weight)


def default_context(goal: Goal) -> int:
    return _DEFAULT_CONTEXT.get(goal, 8192)
