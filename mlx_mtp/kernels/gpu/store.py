"""Keeps the check's findings on disk, for as long as nothing that they depend on changes."""

import hashlib
import json
import platform
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from mlx_mtp.errors import notify
from mlx_mtp.files import atomic_path, cache_dir
from mlx_mtp.kernels.gpu.findings import Finding, Findings
from mlx_mtp.kernels.gpu.operation import Operation
from mlx_mtp.metal import library


def source_digest() -> str:
    """Of the kernels, their launchers, the check, and the reference that it compares with."""
    here = Path(__file__).parent
    paths = [
        *library.FOLDER.rglob("*.metal"),
        *(path for folder in (library.FOLDER, here, here.parent) for path in folder.glob("*.py")),
    ]
    digest = hashlib.sha256()
    for path in sorted(paths, key=lambda path: path.parts[-2:]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def circumstances() -> dict[str, str]:
    """Apple's compiler comes with the OS, so the OS's build counts too."""
    device = mx.device_info()
    return {
        "chip": f"{device.get('device_name')} {device.get('architecture')}",
        "os": f"{platform.mac_ver()[0]} {platform.version()}",
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "source": source_digest(),
    }


class Store:
    """Findings by operation, so that models which share a size share its check."""

    def __init__(self) -> None:
        name = hashlib.sha256(json.dumps(circumstances()).encode()).hexdigest()[:16]
        self.path = cache_dir() / "metal-checks" / f"{name}.json"

    def read(self) -> dict[str, Findings]:
        """A missing or damaged file only means checking again."""
        try:
            stored = json.loads(self.path.read_text(encoding="utf-8"))
            return {
                identity: {name: _finding(**fields) for name, fields in findings.items()}
                for identity, findings in stored.items()
            }
        except (OSError, ValueError, TypeError, AttributeError):
            return {}

    def add(self, fresh: dict[Operation, Findings]) -> None:
        known = self.read() | {op.identity: findings for op, findings in fresh.items()}
        stored = {
            identity: {name: asdict(finding) for name, finding in findings.items()}
            for identity, findings in known.items()
            if all(finding.is_lasting for finding in findings.values())
        }
        try:
            with atomic_path(self.path) as scratch:
                scratch.write_text(json.dumps(stored), encoding="utf-8")
        except OSError as error:
            notify(
                f"Cannot save the kernel check in {self.path.parent} ({error.strerror}), so it "
                "will run at every load. Make that folder writable."
            )


def _finding(failure: str | None, digest: str | None, seconds: dict[str, float]) -> Finding:
    return Finding(failure, digest, {int(rows): float(time) for rows, time in seconds.items()})
