"""A sweep's checkpoint: a manifest in JSON, and an `.npz` file for each group of finished lanes."""

import functools
import importlib.metadata
import json
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import jax
import numpy as np

from jaxopt_rbo.programs.fingerprint import digest
from jaxopt_rbo.sweeps.execution import Arrays

FORMAT = 2
_FIELDS = {"format", "software", "axes", "values", "program", "outputs"}
"""Those of format 1. Format 2 adds "data", and names its sweep in each file of lanes."""
_MANIFEST, _PARTIAL = "manifest.json", ".partial"
_SECONDS_BETWEEN_FILES = 0.5


class Checkpoint:
    def __init__(self, directory: str | os.PathLike[str], description: dict[str, Any]) -> None:
        """Open the directory, or begin it. Raises unless it is empty or of this same sweep."""
        if "://" in str(directory):
            raise ValueError(
                f"checkpoint={directory} is a URL. Give a local directory, or mount the bucket."
            )
        self.directory = Path(directory).expanduser()
        wanted = {"format": FORMAT, "software": _software(), **description}
        self.directory.mkdir(parents=True, exist_ok=True)
        # Listed first, since another host may write the manifest, and then lanes, at any moment.
        others = [path for path in self.directory.iterdir() if not path.name.startswith(".")]
        if not (self.directory / _MANIFEST).exists():
            if others:
                self.refuse("holds other files")
            self._write(_MANIFEST, lambda file: file.write(json.dumps(wanted, indent=1).encode()))
        manifest = (self.directory / _MANIFEST).read_bytes()
        try:
            found = json.loads(manifest)
        except ValueError:
            self.refuse(f"has a damaged {_MANIFEST}, so its lanes cannot be told from another's")
        if not isinstance(found, dict) or found.get("format") not in (1, 2) or _FIELDS - set(found):
            self.refuse(f"is not a sweep of format 1 or {FORMAT}")
        self.knows_data, self._sweep = found["format"] > 1, digest([found])
        self.same_software = found["software"] == wanted["software"]
        changed = [axis[0] for axis in wanted["axes"] if axis not in found["axes"]]
        grid = f"another grid, which differs in {', '.join(changed)}" if changed else "another grid"
        causes = {"axes": grid, "values": grid, "outputs": "another function"}
        if self.knows_data:
            causes |= {"data": "other data"}
        if self.same_software:
            causes |= {"program": "another function or other data"}
        for field, cause in causes.items():
            if found.get(field) != wanted[field]:
                self.refuse(f"belongs to a sweep of {cause}")
        self._outputs, self._written = found["outputs"], -np.inf
        self._pending: list[tuple[np.ndarray, Arrays]] = []

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"checkpoint={self.directory} {reason}. Choose a new directory.")

    def finished(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        """The lanes and the outputs of each file."""
        dtypes = [jax.numpy.dtype(output["dtype"]) for output in self._outputs]
        for path in sorted(self.directory.glob("lanes-*.npz")):
            try:
                with np.load(path) as file:
                    sweep = file.get("sweep", None if self.knows_data else self._sweep)
                    count = len(dtypes) if (is_own := sweep == self._sweep) else 0
                    lanes, arrays = file["lanes"], [file[f"arr_{k}"] for k in range(count)]
            except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
                raise ValueError(
                    f"{path} is damaged. Delete it, and its lanes run again."
                ) from error
            if not is_own:
                raise ValueError(f"{path} belongs to another sweep. Move it out of the directory.")
            # NumPy stores a dtype that it lacks, such as bfloat16, as raw bytes.
            yield lanes, [array.view(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]

    def add(self, lanes: np.ndarray, outputs: Arrays) -> None:
        self._pending.append((lanes, outputs))
        if time.monotonic() > self._written + _SECONDS_BETWEEN_FILES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        lanes, outputs = jax.tree.map(lambda *parts: np.concatenate(parts), *self._pending)
        name = f"lanes-{lanes[0]:09d}-{digest([lanes])[:8]}.npz"
        self._write(name, lambda file: np.savez(file, *outputs, lanes=lanes, sweep=self._sweep))
        self._pending, self._written = [], time.monotonic()

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        """A kill leaves the whole file or none of it."""
        partial = self.directory / f".{uuid.uuid4().hex}{_PARTIAL}"
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.directory / name)


def _software() -> str:
    """What decides, apart from the user's code, a function's trace and its random numbers."""
    settings = [
        jax.config.values[f"jax_{name}"] for name in ("threefry_partitionable", "enable_x64")
    ]
    return digest([_libraries(), jax.default_backend(), settings])


@functools.cache
def _libraries() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in ("jax", "optax", "equinox")]
    return digest([*versions, *(path.read_bytes() for path in sources)])
