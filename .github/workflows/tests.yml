name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The hosted GPU is virtual: it shows what Apple's compiler makes of the kernels, not their speed.
  metal:
    strategy:
      fail-fast: false
      matrix:
        # The version of the Metal language follows the OS.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Set up, and require a GPU
        id: setup
        run: |
          scripts/test --version
          .venv/bin/python -c 'import mlx.core as mx; print(mx.device_info()); assert mx.metal.is_available()'
      - name: Kernel tests
        run: scripts/test tests/metal tests/kernels tests/cli/test_doctor.py
      - name: Doctor
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        run: .venv/bin/mlx-mtp doctor --kernels metal

  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Lint and test, with the Metal kernels in the simulator
        run: scripts/test
