"""Seeds derived from names, so that no random choice depends on order or batching."""

import hashlib
from numbers import Integral

from earmark.errors import UsageError


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends only on the text of `parts`."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def to_torch_seed(seed: int) -> int:
    """Reduce any integer, NumPy's included, to the range that a torch generator accepts."""
    if not isinstance(seed, Integral):
        raise UsageError(f"seed must be an integer, not {seed!r}.")
    return int(seed) % 2**63
