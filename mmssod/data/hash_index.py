"""Hamming-distance search over perceptual hashes, with a bounded cost per query."""

import numpy as np

from mmssod.data.fingerprints import HASH_SIDE
from mmssod.data.image_set import concatenate_ranges

BAND_COUNT = 48
BAND_BITS = 20
MAX_BUCKET_SIZE = 8  # Further entries of a bucket are reachable only through other bands.
QUERY_BATCH_SIZE = 1024
# Bands sample the 12 x 12 lowest frequencies, which lossy compression changes least.
_LOW_FREQUENCY_BITS = np.arange(HASH_SIDE**2).reshape(HASH_SIDE, HASH_SIDE)[:12, :12].ravel()
_BANDS = np.array(
    [
        np.random.RandomState(band).choice(_LOW_FREQUENCY_BITS, BAND_BITS, replace=False)
        for band in range(BAND_COUNT)
    ]
)


def _compute_bucket_keys(hashes: np.ndarray) -> np.ndarray:
    """Return (hashes, BAND_COUNT) keys: the band's number followed by its sampled bits."""
    bits = np.unpackbits(np.ascontiguousarray(hashes.T), axis=0)
    keys = np.repeat(np.arange(BAND_COUNT, dtype=np.uint32)[:, None], len(hashes), axis=1)
    for positions in _BANDS.T:
        keys <<= 1
        keys |= bits[positions]
    return keys.T


class HashIndex:
    """Locality-sensitive hashing by bit sampling. All-zero hashes match nothing.

    Args:
        hashes: (count, 32) uint8, the `hash` field of fingerprints.
    """

    def __init__(self, hashes: np.ndarray) -> None:
        self._hashes = np.ascontiguousarray(hashes)
        nonzero_indices = np.flatnonzero(self._hashes.any(1)).astype(np.int32)
        keys = _compute_bucket_keys(self._hashes[nonzero_indices]).T
        indices = np.empty(keys.shape, np.int32)
        for band, band_keys in enumerate(keys):
            order = np.argsort(band_keys, kind='stable')
            keys[band], indices[band] = band_keys[order], nonzero_indices[order]
        self._keys, self._indices = keys.ravel(), indices.ravel()

    def find_pairs(self, hashes: np.ndarray, max_distance: int) -> np.ndarray:
        """Return (pairs, 3) rows of query index, indexed hash's index and Hamming distance."""
        batches = [np.zeros((0, 3), np.int64)]
        for start in range(0, len(hashes), QUERY_BATCH_SIZE):
            batch = np.ascontiguousarray(hashes[start : start + QUERY_BATCH_SIZE])
            keys = _compute_bucket_keys(batch).ravel()
            bucket_starts = np.searchsorted(self._keys, keys)
            counts = np.minimum(
                np.searchsorted(self._keys, keys, 'right') - bucket_starts, MAX_BUCKET_SIZE
            )
            targets = self._indices[concatenate_ranges(bucket_starts, counts)]
            queries = np.repeat(np.arange(len(keys)) // BAND_COUNT, counts)
            xor_bits = batch.view(np.uint64)[queries] ^ self._hashes.view(np.uint64)[targets]
            distances = np.bitwise_count(xor_bits).sum(1, dtype=np.int64)
            match_indices = np.flatnonzero((distances <= max_distance) & batch.any(1)[queries])
            _, unique_indices = np.unique(
                queries[match_indices] << 32 | targets[match_indices], return_index=True
            )
            batches.append(
                np.stack([queries + start, targets, distances], 1)[match_indices[unique_indices]]
            )
        return np.concatenate(batches)
