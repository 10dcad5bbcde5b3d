"""Each peer in its own virtual environment, made once, under the cache folder."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from mlx_mtp.errors import MTPError
from mlx_mtp.files import cache_dir

FOLDER = cache_dir() / "peers"
OURS = "mlx-mtp"

_MLX = f"mlx{'' if sys.platform == 'darwin' else '[cpu]'}=={version('mlx')}"
_MLX_LM = "mlx-lm==0.32.2"
# The `pip install` commands. mlx-vlm's own list adds audio and video, which text never uses.
_INSTALLS = {
    "mlx-lm": [[_MLX, _MLX_LM]],
    "mlx-vlm": [[_MLX, _MLX_LM, "pillow", "requests"], ["--no-deps", "mlx-vlm==0.8.6"]],
    "llama.cpp": [["--no-binary", "llama-cpp-python", "llama-cpp-python==0.3.38", "gguf"]],
}
# A generic build can be many times slower. On a Mac, Metal is on by default.
_BUILD_SETTINGS = {"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}
PEERS = tuple(_INSTALLS)


def python_of(engine: str) -> Path:
    """Installs it first, if need be."""
    if engine == OURS:
        return Path(sys.executable)
    folder, wanted = FOLDER / engine, repr(_INSTALLS[engine])
    python, record = folder / "bin" / "python", folder / "installed.txt"
    if not record.exists() or record.read_text() != wanted:
        print(f"Installing {engine} in {folder}. This may take minutes.", file=sys.stderr)
        run([sys.executable, "-m", "venv", "--clear", folder])
        for arguments in _INSTALLS[engine]:
            run([python, "-m", "pip", "install", "--quiet", *arguments])
        record.write_text(wanted)
    return python


def run(command: list[str | Path]) -> None:
    if subprocess.run(command, env=os.environ | _BUILD_SETTINGS, stdout=sys.stderr).returncode:
        raise MTPError(
            f"`{' '.join(map(str, command))}` failed, as told above. "
            "Mend that, or leave its peer out with --peers."
        )
