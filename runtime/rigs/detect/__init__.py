"""What this machine has: its cards, RAM, cores and NUMA nodes."""
