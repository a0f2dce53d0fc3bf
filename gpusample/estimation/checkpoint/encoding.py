"""What both formats share: arrays in JSON, the checksum, and the report of a mismatch."""

import base64
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Document = dict[str, Any]


class MismatchError(Exception):
    """The file cannot be resumed. The message is a predicate whose subject is the file."""


def encode_array(array: NDArray[Any]) -> Document:
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    data = base64.b64encode(little_endian.tobytes()).decode()
    return {"dtype": little_endian.dtype.str, "shape": list(array.shape), "data": data}


def decode_array(entry: Document) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(entry["data"]), entry["dtype"]).reshape(entry["shape"])


def compute_checksum(document: Document) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def check_fields(
    stored: Mapping[str, object], current: Mapping[str, object], digests: Collection[str] = ()
) -> None:
    """Raise for the first field that differs. The message omits the values of `digests`."""
    for name, value in current.items():
        if stored.get(name) != value:
            detail = "" if name in digests else f" (stored {stored.get(name)}, requested {value})"
            raise MismatchError(f"is from a job with another {name}{detail}")
