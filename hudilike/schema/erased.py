"""`ErasedKeys` recognises the record keys that were erased, without holding them."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudilike.arrays import Flags, Ints
from hudilike.compat import cached_property
from hudilike.format.keys import hash_keys

MAX_ERASED_KEYS = 1_000_000

# The short hash is quick, and spares most keys the digest, which is computed one by one.
_SHORT_BITS, _DIGEST_BYTES = 24, 16
_ENTRY = np.dtype([("short", ">u4"), ("digest", f"V{_DIGEST_BYTES}")])


@dataclass(frozen=True)
class ErasedKeys:
    # Both hashes are keyed with this, so that no two tables have the same ones for a key.
    salt: str = ""
    # Each key's hashes, in the form of `_ENTRY`.
    hashes: bytes = b""

    def __len__(self) -> int:
        return len(self.hashes) // _ENTRY.itemsize

    def contains(self, keys: pa.Array) -> Flags:
        found = np.zeros(len(keys), np.bool_)
        if self:
            suspects = np.flatnonzero(np.isin(self._short_hashes(keys), self._shorts))
            found[suspects] = [entry in self._entries for entry in self._hash(keys.take(suspects))]
        return found

    def with_keys(self, keys: pa.Array) -> "ErasedKeys":
        return replace(self, hashes=b"".join(sorted(self._entries.union(self._hash(keys)))))

    def without_keys(self, keys: pa.Array) -> "ErasedKeys":
        return replace(self, hashes=b"".join(sorted(self._entries.difference(self._hash(keys)))))

    @cached_property
    def _entries(self) -> frozenset[bytes]:
        return frozenset(np.frombuffer(self.hashes, f"V{_ENTRY.itemsize}").tolist())

    @cached_property
    def _shorts(self) -> Ints:
        return np.frombuffer(self.hashes, _ENTRY)["short"].astype(np.int64)

    def _short_hashes(self, keys: pa.Array) -> Ints:
        return hash_keys(pc.binary_join_element_wise(self.salt, keys, "")) % (1 << _SHORT_BITS)

    def _hash(self, keys: pa.Array) -> list[bytes]:
        salt = self.salt.encode()
        return [
            short.to_bytes(4)
            + hashlib.blake2b(key.encode(), digest_size=_DIGEST_BYTES, key=salt).digest()
            for short, key in zip(self._short_hashes(keys).tolist(), keys.to_pylist(), strict=True)
        ]
