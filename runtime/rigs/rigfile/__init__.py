"""A rig as a TOML table. It holds figures and names only: the variables of a launch are derived, never read."""

from runtime.rigs.rigfile.reading import read_rig_file, rig_from_table
from runtime.rigs.rigfile.writing import rig_to_table, save_rig

__all__ = ["read_rig_file", "rig_from_table", "rig_to_table", "save_rig"]
