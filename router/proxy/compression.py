"""Request bodies that arrive compressed, as Codex sends them. Engines take only plain ones."""

import sys
import zlib
from collections.abc import Callable
from functools import partial

from router.dialects import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECOMPRESSORS: dict[str, Callable[[], "zlib._Decompress | zstd.ZstdDecompressor"]] = {
    "gzip": partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
    "deflate": partial(zlib.decompressobj, zlib.MAX_WBITS),
    "zstd": zstd.ZstdDecompressor,
}


def inflate(packed: bytes, encoding: str, most: int) -> bytes:
    """Stops one byte past `most`, however much more there is."""
    decompressor = DECOMPRESSORS[encoding]()
    try:
        data = decompressor.decompress(packed, most + 1)
        if len(data) > most or (decompressor.eof and not decompressor.unused_data):
            return data
    except (zlib.error, zstd.ZstdError):
        pass
    raise ApiError(400, "invalid_body", f"The body is not one whole {encoding} stream, as its Content-Encoding says.")
