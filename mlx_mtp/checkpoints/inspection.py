"""What loading would find in a checkpoint. It takes loading's own steps, and reads no matrix."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mtp.cache.plan import MemoryPlan
from mlx_mtp.checkpoints import gguf_qwen, hub
from mlx_mtp.checkpoints import head_inspection as heads
from mlx_mtp.checkpoints.assistant import is_assistant
from mlx_mtp.checkpoints.defaults import configured_sampling, read_generation_config
from mlx_mtp.checkpoints.formats import format_of
from mlx_mtp.checkpoints.gguf_file import is_gguf, read_gguf
from mlx_mtp.checkpoints.head_files import announces_head, head_names, trunk_names
from mlx_mtp.checkpoints.head_places import files_in
from mlx_mtp.checkpoints.loader import check_has_tokenizer, head_too_large, load_tokenizer
from mlx_mtp.checkpoints.outline import as_on_the_hub, hub_outline
from mlx_mtp.checkpoints.sizing import imagine_trunk, open_trunk, with_drafter, with_likely_head
from mlx_mtp.checkpoints.stock import what_stock_means
from mlx_mtp.checkpoints.tensors import read_header, read_index, read_json, read_tensors
from mlx_mtp.checkpoints.trunks import MODELOPT_FILE, read_config
from mlx_mtp.errors import MTPError
from mlx_mtp.kernels.gpu.dispatch import Recorder
from mlx_mtp.kernels.select import select_kernels
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.stock import StockTrunk
from mlx_mtp.models.trunk import Trunk

_AS_IMPORTED = {"quantization": {"bits": 4, "group_size": 64}}


@dataclass
class Report:
    """A field stays None when it does not apply, or when an error came before it was known."""

    source: str
    kind: str | None = None  # "model", "head" or "gguf"
    config: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    head: heads.HeadReport = field(default_factory=heads.HeadReport)
    kernels: str | None = None
    exact: bool | None = None
    notes: list[str] = field(default_factory=list)
    has_weights: bool = False  # if not, the plans are from the config alone
    plan: MemoryPlan | None = None
    plan_with_head: MemoryPlan | None = None
    error: str | None = None  # the first that loading would raise

    @contextmanager
    def noting_error(self) -> Iterator[None]:
        try:
            yield
        except MTPError as error:
            self.error = self.error or str(error)
        except (ValueError, LookupError, ArithmeticError):
            # Going on past loading's error can meet sizes that its checks would have kept out.
            if self.error is None:
                raise


def inspect_model(source: str, revision: str | None = None, kernels: str = "auto") -> Report:
    """`source` is a folder, a file, a hub id, or `owner/repo/file.gguf`."""
    report = Report(source)
    with report.noting_error():
        if named := hub.named_gguf(source):
            return _of_repo(named[0], revision, kernels, named[1])
        if path := hub.local_path(source, revision):
            return _Inspection(source, path, kernels).run()
        if folder := hub.cached_snapshot(source, revision):
            return _of_cached(source, folder, kernels)
        return _of_repo(source, revision, kernels)
    return report


def _of_cached(repo: str, folder: Path, kernels: str) -> Report:
    report = _Inspection(repo, folder, kernels).run()
    if report.head.status == "dropped" and not (report.head.source or report.error):
        # Another tool's download may have left a side file on the hub, which loading would fetch.
        with suppress(MTPError):
            return _of_repo(repo, folder.name, kernels)
    return report


def _of_repo(repo: str, revision: str | None, kernels: str, gguf: str = "") -> Report:
    with hub_outline(repo, revision, gguf) as (folder, gguf):
        source = f"{repo}/{gguf}" if gguf else repo
        report = _Inspection(source, folder / gguf, kernels, has_data=False).run()
    report.error = report.error and as_on_the_hub(report.error, folder, repo)
    report.head.problems = [as_on_the_hub(text, folder, repo) for text in report.head.problems]
    return report


class _Inspection:
    """Without `has_data` the files are outlines, in which only configs and headers are real."""

    def __init__(self, source: str, path: Path, kernels: str, has_data: bool = True) -> None:
        self.path, self.kernels, self.has_data = path, kernels, has_data
        self.report = Report(source)

    def run(self) -> Report:
        with self.report.noting_error():
            if is_gguf(self.path):
                self._gguf()
            elif self.path.is_dir():
                self._folder()
            else:
                self._file()
        return self.report

    def _folder(self) -> None:
        report, folder = self.report, self.path
        if (folder / "config.json").exists():
            report.kind, report.config = "model", read_json(folder / "config.json")
            report.head.announced = announces_head(report.config)
        with report.noting_error():
            heads.note_index(report.head, folder, report.config)
        if self._holds_only_a_head():
            return self._lone_head()
        report.config = config = read_config(folder, report.source)
        with report.noting_error():
            configured_sampling(read_generation_config(folder))
        kernels = select_kernels(self.kernels)
        with report.noting_error():
            trunk, report.plan = open_trunk(folder, config, kernels, report.source)
            report.has_weights = True
        if report.plan is None:
            trunk, report.plan = imagine_trunk(config, kernels, report.source)
        self._note_kernels(trunk, config)
        if not isinstance(trunk, StockTrunk):
            self._note_head(trunk, report.plan)
        elif report.has_weights:
            report.head.status = "unsupported"
        report.plan.check(report.source)
        check_has_tokenizer(folder, report.source)
        if self.has_data:
            load_tokenizer(folder, report.source, {}, [])

    def _holds_only_a_head(self) -> bool:
        config, folder = self.report.config, self.path
        lists: list[Collection[str]] = [index] if (index := read_index(folder)) else []
        # A file that cannot be read is reported when it is opened, and may be the trunk.
        with suppress(MTPError):
            lists = lists or [read_header(folder / file)[0] for file in files_in(folder)]
        if is_assistant(config) or (not lists and config.get("model_type") == "qwen3_5_mtp"):
            return True
        return bool(lists) and all(_is_only_a_head(config, names) for names in lists)

    def _lone_head(self) -> None:
        report, files = self.report, files_in(self.path)
        report.kind = "head"
        report.quantization = format_of(report.config).name if report.config else None
        if not files:
            raise MTPError(f"{self.path} has no .safetensors files. Download the head again.")
        if is_assistant(report.config):
            report.head.describe("shards", files, read_tensors(self.path / file for file in files))
        else:
            heads.note_own_head(report.head, self.path, report.config, None, "auto")
        if report.head.status != "present":
            raise MTPError(next(iter(report.head.problems), f"{self.path} holds no whole head."))
        report.has_weights, report.head.packaging = True, "repo of its own"

    def _file(self) -> None:
        report, tensors = self.report, {}
        if self.path.suffix == ".safetensors":
            tensors = read_tensors([self.path])
        if not _is_only_a_head({}, tensors):
            raise MTPError(
                f"{report.source} is neither a GGUF nor a head's file. "
                "Pass the model's folder, which holds config.json."
            )
        report.kind, report.has_weights = "head", True
        report.head.describe("file of its own", [self.path.name], tensors)
        if part := heads.missing_part({}, tensors):
            report.head.status = "unusable"
            report.head.problems.append(f"{self.path} has no {part} tensors. Use a whole head.")
            raise MTPError(report.head.problems[0])

    def _gguf(self) -> None:
        report, gguf = self.report, read_gguf(self.path)
        report.kind, report.has_weights = "gguf", True
        report.config = {"model_type": gguf.architecture}
        tensors = gguf.tensors.values()
        kinds = sorted({tensor.type for tensor in tensors if len(tensor.shape) > 1})
        report.quantization = f"GGUF {', '.join(kinds)}"
        report.config = gguf_qwen.gguf_config(gguf)
        report.head.announced = announces_head(report.config)
        if own := {name: gguf.tensors[name] for name in gguf_qwen.head_names(gguf)}:
            report.head.describe("GGUF", [self.path.name], own)
        else:
            report.head.status = "dropped" if report.head.announced else "none"
            heads.note_other_heads(report.head, report.source, self.path, report.config, None)
        if not gguf_qwen.has_trunk(gguf):
            report.kind = "head"
            if not own:
                raise MTPError(f"{report.source} holds neither a model nor a head. Use another.")
            return
        config = report.config | _AS_IMPORTED
        trunk, report.plan = imagine_trunk(config, select_kernels(self.kernels), report.source)
        report.kernels, report.exact = trunk.kernels.name, trunk.exact
        report.plan_with_head = with_likely_head(report.plan, trunk, config)
        report.notes.append("The kernels and the memory are those of a 4-bit import.")
        report.plan.check(f"A 4-bit import of {report.source}")

    def _note_head(self, trunk: Trunk, plan: MemoryPlan) -> None:
        report, head, drafter = self.report, self.report.head, None
        if report.has_weights:
            norms = "auto" if self.has_data else "shifted"
            drafter = heads.note_own_head(head, self.path, report.config, trunk, norms)
        if drafter is None and head.status != "listed":
            heads.note_other_heads(head, report.source, self.path, report.config, trunk)
            drafter = heads.shipped_head(head, trunk, self.has_data and report.has_weights)
        may_be_there = head.announced and not report.has_weights
        if drafter is not None:
            report.plan_with_head = with_drafter(plan, trunk, drafter)
        elif head.source or head.candidates or may_be_there:
            report.plan_with_head = with_likely_head(plan, trunk, report.config)
        if plan.can_load and (warning := head_too_large(report.plan_with_head or plan)):
            head.problems.append(warning)

    def _note_kernels(self, trunk: Trunk, config: dict[str, Any]) -> None:
        report = self.report
        report.kernels = trunk.kernels.name
        if isinstance(trunk, StockTrunk):
            report.exact = False
            report.notes.append(what_stock_means(trunk))
            with suppress(MTPError):  # mlx-lm reads some formats that our families do not
                report.quantization = format_of(config).name
            return
        weights, gaps = format_of(config), _metal_gaps(trunk)
        report.quantization = weights.name
        report.exact = trunk.exact and weights.own_kernels and not gaps
        named = re.search(r"(?i)\w*fp[48]|\dbit", Path(report.source).name)
        if named and "float" in weights.name:
            report.quantization = f"{named[0]} by its name, {weights.name} by its config"
            if not report.has_weights:
                report.notes.append(
                    f"The sizes are those of {weights.name}, since no quantization is given in "
                    f"config.json or {MODELOPT_FILE}."
                )
        elif weights.cost:
            report.notes.append(weights.cost)
        if weights.own_kernels and gaps:
            report.notes.append(f"Stock MLX stands in for {', '.join(gaps)}.")
        if not trunk.row_invariant:
            report.notes.append("Stock MLX runs this family's attention or state-space layers.")


def _is_only_a_head(config: dict[str, Any], names: Collection[str]) -> bool:
    return bool(head_names(config, names)) and not trunk_names(config, names)


def _metal_gaps(trunk: Trunk) -> list[str]:
    """What the metal kernels do not cover, from a pass that is built and never run."""
    if trunk.kernels.name != "metal":
        return []
    recorder = Recorder()
    trunk(mx.zeros(1, mx.uint32), Batch(recorder, [trunk.make_cache()], [1]))
    gaps = (operation.uncovered() for operation in recorder.operations.values())
    return sorted(set(filter(None, gaps)))
