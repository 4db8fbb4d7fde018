"""Each sample's seed, which is the same whichever backend draws it."""

from blake3 import blake3


def sample_seed(seed: int, is_rows_own: bool, identity: str, sample: int) -> int:
    """A job's seed is mixed with the row's identity, or identical rows would draw alike."""
    if is_rows_own:
        return (seed + sample) % 2**63
    return int.from_bytes(blake3(f"{seed}:{identity}:{sample}".encode()).digest(8)) % 2**63
