"""What joins a card to its host, in GB/s one way."""

C2C_GBS = 450.0  # NVLink-C2C is 900 GB/s, both ways together
_LANE_GBS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}


def pcie_gbs(generation: int, lanes: int) -> float:
    known_generation = min(max(generation, 1), max(_LANE_GBS))
    return round(_LANE_GBS[known_generation] * lanes, 2)


def slot_name(generation: int, lanes: int) -> str:
    return f"PCIe {generation}.0 x{lanes}"
