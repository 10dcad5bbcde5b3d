"""Keeping what the depth policy measured, so that the next run starts from it."""

import hashlib
import json
import platform
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

from mlx_mtp.engine.acceptance import Acceptance, Watchdog
from mlx_mtp.engine.costs import KINDS, RoundCosts
from mlx_mtp.engine.policy import Experience
from mlx_mtp.errors import notify
from mlx_mtp.files import atomic_path, cache_dir

_FORMAT_VERSION = 1


def experience_path(*identity: object) -> Path:
    """`identity` is whatever else decides a round's cost: the weights, the head, the kernels."""
    machine = (platform.node(), platform.machine(), mx.__version__)  # type: ignore[attr-defined]
    key = hashlib.sha256(repr((machine, identity)).encode()).hexdigest()[:16]
    return cache_dir() / "depth" / f"{key}.json"


def read_experience(path: Path) -> Experience:
    try:
        stored = json.loads(path.read_bytes())
        costs, usual = stored["relative_costs"], stored["acceptance"]
        deepest, rounds = int(stored["deepest_measured"]), int(stored["rounds"])
        watchdog = Watchdog(has_worked=stored["head_works"] is True)
        is_sound = len(costs) == KINDS and all(1e-3 < cost < 1e3 for cost in costs)
        if stored["version"] == _FORMAT_VERSION and is_sound and 0 <= usual <= 1:
            return Experience(RoundCosts(costs, deepest), Acceptance(usual), watchdog, rounds)
    except OSError:
        return Experience()
    except (ValueError, LookupError, TypeError, OverflowError):
        pass
    notify(f"{path} is damaged or from a newer version. Round costs will be measured again.")
    return Experience()


def write_experience(path: Path, experience: Experience) -> None:
    if not experience.costs.off_is_known:
        return
    stored = {
        "version": _FORMAT_VERSION,
        "relative_costs": experience.costs.relative(),
        "deepest_measured": experience.costs.deepest_known,
        "head_works": experience.watchdog.has_worked,
        "rounds": experience.rounds,
        "acceptance": experience.acceptance.usual,
    }
    # With a read-only cache, each run simply measures for itself.
    with suppress(OSError), atomic_path(path) as partial:
        partial.write_text(json.dumps(stored))
