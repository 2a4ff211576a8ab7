"""Interleaved conversations, replayed on the Python engine to measure its RAM tier."""

import random
import statistics
from dataclasses import dataclass

from fit.plan import Plan
from gguf_tools.errors import InputError
from runtime.chat import Chat
from runtime.python_engine.load import Save, load_llama

TURNS = 4
_REPLY_TOKENS = 16
_MOST_MESSAGE_TOKENS = 64
_LEAST_MESSAGE_TOKENS = 8
_MARKUP_TOKENS = 32  # a generous guess at what a template adds to a turn
_WORDS = ("the", "one", "old", "red", "quiet", "river", "stone", "house", "garden", "letter", "sees", "keeps", "finds")


@dataclass(frozen=True)
class ReplayResult:
    conversations: int
    save: Save
    turns: int  # of all conversations together
    prompt_tokens: int
    hit_rate: float  # the share of prompt tokens that were not computed again
    possible_hit_rate: float  # the share that had been computed before, in any conversation
    first_token_s: float  # the mean
    bytes_copied: int
    peak_bytes: int
    budget_bytes: int


def replay(plan: Plan, conversations: int, save: Save = "lazy") -> ReplayResult:
    """Load the model, and give each conversation its turns, in a new order every round. All share a system prompt."""
    if conversations < 1:
        raise InputError(f"--conversations takes numbers from 1, not {conversations}.")
    context = plan.launch.settings.n_ctx_seq
    length = min(_MOST_MESSAGE_TOKENS, context // (TURNS + 2) - _REPLY_TOKENS - _MARKUP_TOKENS)
    if length < _LEAST_MESSAGE_TOKENS:
        raise InputError(f"A context of {context} is too short to replay conversations. Use --ctx 512 or more.")
    llama = load_llama(plan, save=save)

    import numpy as np

    from runtime.python_engine.prompt_cache.store import common_length
    from runtime.python_engine.responder import PythonResponder

    chance = random.Random(0)

    def prose(tokens: int) -> str:
        words = " ".join(chance.choices(_WORDS, k=tokens)).encode()
        return llama.detokenize(llama.tokenize(words, add_bos=False)[:tokens]).decode().strip()

    try:
        system = prose(2 * length)
        responder = PythonResponder(llama, {"temperature": 0})
        chats = [Chat(responder, system, _REPLY_TOKENS) for _ in range(conversations)]
        computed, possible, waits = [np.empty(0, np.intc)], 0, []
        for _ in range(TURNS):
            for chat in chance.sample(chats, conversations):
                reply, pieces = chat.ask(prose(length))
                list(pieces)
                repeatable = np.array(reply.prompt[:-1], np.intc)  # the last token is always computed, for its logits
                possible += max(common_length(earlier, repeatable) for earlier in computed)
                computed.append(llama.input_ids[: llama.n_tokens].copy())
                waits.append(reply.first_token_s)
    finally:
        llama.close()
    counters = llama.counters
    return ReplayResult(
        conversations,
        save,
        turns=len(waits),
        prompt_tokens=counters.prompt_tokens,
        hit_rate=counters.reused_tokens / counters.prompt_tokens,
        possible_hit_rate=possible / counters.prompt_tokens,
        first_token_s=statistics.fmean(waits),
        bytes_copied=counters.bytes_copied,
        peak_bytes=counters.peak_bytes,
        budget_bytes=plan.launch.settings.prompt_cache,
    )
