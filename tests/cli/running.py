"""Running a command in this process."""

from typing import NamedTuple

from mlx_mtp.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run_command(capsys, *arguments):
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        status = exit.code
    return Result(status, *capsys.readouterr())


def assert_clean_error(result, cause):
    assert result.status != 0 and result.out == ""
    assert result.err.splitlines()[-1].startswith("mlx-mtp: error: ")
    assert cause in result.err.splitlines()[-1]
