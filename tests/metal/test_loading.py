"""What a load checks and chooses for the trunk does not depend on the head."""

from mlx_mtp.checkpoints import catalog, head_probe, head_search
from mlx_mtp.cli import doctor_subjects
from mlx_mtp.kernels.gpu import backend, survey
from mlx_mtp.kernels.gpu.backend import MetalKernels
from mlx_mtp.kernels.gpu.checker import Checker
from mlx_mtp.kernels.gpu.findings import Finding
from mlx_mtp.kernels.gpu.operation import STOCK, STOCK_BY_ROW
from mlx_mtp.kernels.reference import ReferenceKernels
from tests import tiny, tiny_gemma
from tests.metal.device import QUICK


class Scripted:
    """An examiner that runs nothing. Every variant passes, and keeps pace."""

    stopwatch = None

    def __init__(self, *_):
        self.calls = []

    def examine(self, work):
        self.calls.append(counts(work))
        return {op: {name: self._finding(name) for name in work[op]} for op in work}

    def _finding(self, name):
        if name in (STOCK, STOCK_BY_ROW):
            return Finding(None, None, {1: 1.0, 5: 1.0 if name == STOCK else 5.0})
        return Finding(None, "equal", {1: 1.0, 5: 1.0})


def scripted_kernels():
    return MetalKernels(False, QUICK, Checker(Scripted()))


def counts(operations):
    return {operation.identity: len(operation.operands) for operation in operations}


def test_pace_is_judged_on_the_trunk_alone(dense_folder, load_with, monkeypatch):
    judged = []
    for module in (backend, survey):
        monkeypatch.setattr(
            module, "keep_pace", lambda plan, _: judged.append(counts(plan)) or plan
        )
    monkeypatch.setattr(survey, "Examiner", Scripted)
    load_with(dense_folder, scripted_kernels(), head=False)
    load_with(dense_folder, scripted_kernels())
    assert judged == [judged[0]] * 2

    trunk, drafter = doctor_subjects.of_model(load_with(dense_folder, ReferenceKernels())[0])
    survey.survey(scripted_kernels(), trunk, keep=False, of_drafter=drafter)
    assert judged == [judged[0]] * 3


def test_a_probe_finds_the_kernels_checked_as_a_whole(tmp_path, load_with, monkeypatch):
    folder = tiny.write_converted(tmp_path / "tune", head=False)
    head = tiny.write_checkpoint(tmp_path / "head", {}, tiny.official_head())
    monkeypatch.setattr(catalog, "head_repo", lambda source: str(head))
    monkeypatch.setattr(head_probe, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(head_probe, "_TOKENS_EACH", 1)
    monkeypatch.setattr(head_search, "LEAST_USEFUL", 0)
    kernels = scripted_kernels()
    assert load_with(folder, kernels)[0].drafter is not None
    trunk, _head = kernels.checker.examiner.calls
    assert max(trunk.values()) > 1


def test_doctor_examines_what_a_load_does_of_gemmas_assistant(tmp_path, load_with):
    folder = tiny_gemma.write_gemma(tmp_path / "gemma", "dense")
    head, kernels = tiny_gemma.write_assistant(tmp_path / "head", "dense"), scripted_kernels()
    load_with(folder, kernels, head=head)
    examined = doctor_subjects.of_model(load_with(folder, ReferenceKernels(), head=head)[0])
    assert list(map(counts, examined)) == kernels.checker.examiner.calls
