"""What a rig is made of: cards, RAM, NUMA nodes and RPC workers."""
