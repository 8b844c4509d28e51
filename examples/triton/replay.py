"""Sends a captured request to Triton again, and compares the outputs with the captured ones.

    pip install "tritonclient[all]"
    python replay.py tensors.tar --url 127.0.0.1:8000 --version 2

It exits with 0 if every output is the same bit for bit, 1 if not, and 2 if it cannot tell.
"""

import argparse
import io
import json
import sys
import tarfile
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException, deserialize_bytes_tensor
from tritonclient.utils import triton_to_np_dtype as numpy_type

Json = dict[str, Any]

# tritonclient takes these as arguments, and refuses them as parameters.
ARGUMENTS = ("sequence_start", "sequence_end", "priority", "timeout")
RESERVED = ("binary_data_output", "triton_")


@dataclass
class Step:
    archive: tarfile.TarFile
    folder: PurePosixPath
    record: Json

    def load(self, tensor: Json) -> NDArray[Any]:
        if tensor["file"] is None or "problem" in tensor:
            raise ValueError(f"{tensor['name']} was not captured: {tensor['problem']}")
        if not tensor["exact"]:
            print(f"{tensor['name']} was rounded by Triton's trace file", file=sys.stderr)
        stored: NDArray[Any] = np.load(
            io.BytesIO(read(self.archive, str(self.folder / tensor["file"])))
        )
        if tensor["dtype"] == "BYTES":
            stored = deserialize_bytes_tensor(stored.tobytes())
        dtype: np.dtype[Any] = np.dtype(numpy_type(tensor["dtype"]))
        return stored.view(dtype).reshape(tensor["shape"])

    def has_non_finite(self, side: str) -> bool:
        return any(tensor.get("non_finite_count") for tensor in self.record[side])


def read(archive: tarfile.TarFile, name: str) -> bytes:
    file = archive.extractfile(name)
    return file.read() if file else b""


def choose(archive: tarfile.TarFile, wanted: str | None) -> Step:
    """The step whose folder has `wanted` in it, or else the one that made the first NaN."""
    records = [name for name in archive.getnames() if name.endswith("/request.json")]
    steps = [Step(archive, PurePosixPath(n).parent, json.loads(read(archive, n))) for n in records]
    if wanted is not None:
        found = [step for step in steps if wanted in str(step.folder)]
    else:
        made = [s for s in steps if s.has_non_finite("outputs") and not s.has_non_finite("inputs")]
        callers = {
            s.folder.parent / s.record["parent_step"] for s in made if s.record["parent_step"]
        }
        found = [step for step in made if step.folder not in callers]
    if not found:
        raise ValueError("no step matches; give --step a folder that `tar -tf` lists")
    return found[0]


def replay(step: Step, url: str, use_grpc: bool, version: str) -> Any:
    protocol = tritonclient.grpc if use_grpc else tritonclient.http
    model, parameters = step.record["model"], dict(step.record["parameters"])
    arguments = {name: parameters.pop(name) for name in ARGUMENTS if name in parameters}
    with protocol.InferenceServerClient(url) as client:
        as_json = {"as_json": True} if use_grpc else {}
        # The sequence batcher adds control inputs of its own, which a client may not send.
        known = {i["name"] for i in client.get_model_metadata(model, version, **as_json)["inputs"]}
        inputs = []
        for tensor in step.record["inputs"]:
            if tensor["name"] in known:
                inputs.append(protocol.InferInput(tensor["name"], tensor["shape"], tensor["dtype"]))
                inputs[-1].set_data_from_numpy(step.load(tensor))
        return client.infer(
            model,
            inputs,
            model_version=version,
            request_id=step.record["request_id"] or "",
            sequence_id=step.record["sequence_id"] or 0,
            parameters={k: v for k, v in parameters.items() if not k.startswith(RESERVED)},
            **arguments,
        )


def difference(captured: NDArray[Any], replayed: NDArray[Any] | None) -> str | None:
    if replayed is None:
        return "is missing"
    if (captured.dtype, captured.shape) != (replayed.dtype, replayed.shape):
        return f"is {replayed.dtype}{replayed.shape}, and was {captured.dtype}{captured.shape}"
    pairs = zip(captured.flat, replayed.flat, strict=True)
    if captured.dtype == object:
        count = sum(was != now for was, now in pairs)
    else:
        bits = f"u{captured.itemsize}"
        count = np.count_nonzero(captured.view(bits) != replayed.view(bits))
    return f"differs in {count} of {captured.size} elements" if count else None


def non_finite(values: NDArray[Any] | None) -> int:
    if values is None or values.dtype == object:
        return 0
    return int(np.count_nonzero(~np.isfinite(values)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive", help="what the output `tensors` wrote")
    parser.add_argument("--url", default="127.0.0.1:8000", help="Triton's HOST:PORT")
    parser.add_argument("--grpc", action="store_true", help="that is its gRPC port")
    parser.add_argument("--step", help="a part of its folder (default: the one that made a NaN)")
    parser.add_argument("--version", help="the model's version (default: the captured one)")
    options = parser.parse_args()

    with tarfile.open(options.archive) as archive:
        step = choose(archive, options.step)
        version = options.version or str(step.record["version"] or "")
        print(f"replaying {step.folder} on version {version or 'latest'}")
        result = replay(step, options.url, options.grpc, version)
        if step.record["error"]:
            print(f"it succeeds now, and the captured one failed with {step.record['error']}")
            return 1
        if not step.record["outputs"]:
            raise ValueError("no output was captured, so there is nothing to compare")
        is_same = True
        for tensor in step.record["outputs"]:
            captured, replayed = step.load(tensor), result.as_numpy(tensor["name"])
            verdict = difference(captured, replayed)
            is_same &= verdict is None
            print(
                f"{tensor['name']} {verdict or 'is the same'}; NaN or infinite:"
                f" {non_finite(replayed)} now, {non_finite(captured)} captured"
            )
    return 0 if is_same else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError, tarfile.TarError, InferenceServerException) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
