"""`mlx-mtp doctor`: on this machine's own back end, and on `metal` wherever its kernels can run."""

import functools
import itertools
import re
import sys

import mlx.core as mx
import pytest

from mlx_mtp.cli import doctor_subjects
from mlx_mtp.kernels import select
from mlx_mtp.kernels.gpu import store, survey
from mlx_mtp.kernels.gpu.findings import Examiner
from mlx_mtp.kernels.gpu.timing import Stopwatch
from tests.cli.running import assert_clean_error, run_command
from tests.metal.device import QUICK, checked_kernels, editing
from tests.models import tiny_families

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the cpu kernels run on Linux only")


@pytest.fixture(autouse=True)
def own_cache_and_clock(tmp_path, monkeypatch):
    """Every call takes one millisecond."""
    clock = functools.partial(next, itertools.count(step=0.001))
    stopwatch = Stopwatch(clock, chain=1, repeats=1, patience=0, less_overhead=False)
    examiner = Examiner(stopwatch, survey._CPU_EXAMINER.row_counts, survey._CPU_EXAMINER.tolerance)
    monkeypatch.setattr(survey, "_CPU_EXAMINER", examiner)
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path)


def use_metal(monkeypatch, factory):
    def cost(operation, variant, rows):
        return 1e-6 * (rows if variant in ("scalar", "stock, row by row") else 1.1)

    monkeypatch.setattr(select, "select_kernels", lambda _: checked_kernels(factory, cost=cost))


def fact(report, name):
    return re.search(rf"(?m)^{name} +(.*)$", report)[1]


@linux_only
def test_the_report_on_the_cpu_needs_no_model(capsys):
    status, report, _ = run_command(capsys, "doctor")
    assert status == 0
    assert f"mlx {mx.__version__}" in fact(report, "versions")
    assert fact(report, "back end").startswith("cpu (")
    assert fact(report, "checks") == "all passed"
    assert fact(report, "tokens") == "the same at every depth"
    for name in ("matmul", "attention", "gated_delta", "gather_matmul", "route", "pick"):
        assert re.search(rf"(?m)^{name} .*\n  cpu +ok( +1000.0){{4}}\n  stock .* 1000.0$", report)


@linux_only
def test_a_wrong_cpu_kernel_fails_the_report(capsys, monkeypatch, dense_folder):
    from mlx_mtp.kernels.cpu.backend import CpuKernels

    monkeypatch.setattr(CpuKernels, "rms_norm", lambda self, x, norm: x * 3)
    status, report, _ = run_command(capsys, "doctor", "--model", dense_folder)
    assert (status, fact(report, "checks")) == (1, "1 failed")
    assert re.search(r"rms_norm 64.*\n  cpu +FAILED.*\n +it gives wrong results", report)


def test_the_reference_is_not_called_exact(capsys, dense_folder):
    arguments = ("doctor", "--kernels", "reference", "--model", dense_folder)
    status, report, _ = run_command(capsys, *arguments)
    assert (status, fact(report, "tokens")) == (0, "may vary with depth")


def test_metal_is_checked_at_a_models_sizes_and_the_result_kept(capsys, monkeypatch, dense_folder):
    use_metal(monkeypatch, QUICK)
    status, report, _ = run_command(capsys, "doctor", "--model", dense_folder)
    assert (status, fact(report, "runs as")) == (0, "metal")
    assert "-> scalar for one row, matrix 16 for several" in report
    assert re.search(r"scalar +ok +1.0 +2.0 +3.0 +4.0 +5.0 +8.0", report)
    # The head's first matrix is there too.
    assert "matmul 64x128 4-bit/64, 1 a pass" in report
    assert len(store.Store().read()) == report.count(" a pass -> ")


def test_a_failed_metal_kernel_is_shown_with_its_fallback(capsys, monkeypatch):
    small = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    monkeypatch.setattr(doctor_subjects, "_CPU_SIZES", doctor_subjects._CPU_SIZES | small)
    use_metal(monkeypatch, editing("experts_mix", "float(residual[index]) + sum", "sum"))
    status, report, _ = run_command(capsys, "doctor")
    assert (status, fact(report, "runs as")) == (1, "metal (stock mix_experts)")
    assert "mix_experts kernel gives wrong results" in fact(report, "note")
    assert store.Store().read() == {}


def test_a_head_without_its_model_is_refused(capsys):
    assert_clean_error(run_command(capsys, "doctor", "--head", "somewhere"), "Add --model")


@linux_only
def test_metal_off_a_mac_is_a_clean_error(capsys):
    assert_clean_error(run_command(capsys, "doctor", "--kernels", "metal"), "Apple Silicon")


def test_what_a_format_costs_is_told(capsys, tmp_path):
    config = tiny_families.CONFIGS["qwen3_next"]
    folder = tiny_families.write_converted(tmp_path / "model", config, mode="mxfp4")
    report = run_command(capsys, "doctor", "--model", folder, "--kernels", "reference").out
    assert fact(report, "weights") == "mxfp4, left to stock MLX"
    assert "tokens may vary with depth" in fact(report, "note")
