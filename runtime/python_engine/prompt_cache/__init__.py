"""Conversations in RAM for the Python engine: a prompt resumes from the most that is already computed of it.

The least recently used goes first. Room is made before a state is copied, so the budget holds while saving too. A
conversation that cannot fit is not saved, and evicts nothing.

The state of a recurrent or sliding-window model cannot be wound back, and the next turn seldom starts where the last
one ended. So it is checkpointed just before the template opens the reply, at the start of the last message, and where
the prompt parts from a known conversation. A saved conversation takes its checkpoints along. If none is early enough,
the prompt is computed from the start.

Restored state is an exact copy. The engine's rounding can still depend on how a prompt was cut into batches, and on
where a window lies in its ring, so a near tie between two tokens may fall the other way.
"""
