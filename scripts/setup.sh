# Sourced by scripts/run and scripts/test: makes .venv if need be, and keeps it up to date.
# It must work in macOS's bash 3.2.

root=$(CDPATH='' cd -- "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

say() { echo "mlx-mtp: $*" >&2; }
fail() { say "error: $*"; exit 1; }

suitable_python() {
  "$1" -c '
import platform, sys
# An Intel build under Rosetta cannot install MLX, and MLX has wheels for these versions only.
native = sys.platform != "darwin" or platform.machine() == "arm64"
sys.exit(not (native and (3, 11) <= sys.version_info[:2] <= (3, 14)))' 2>/dev/null
}

find_python() {
  for folder in "" /opt/homebrew/bin/ /usr/local/bin/; do
    for name in python3 python3.13 python3.12 python3.11 python3.14; do
      if command -v "$folder$name" >/dev/null && suitable_python "$folder$name"; then
        command -v "$folder$name"
        return
      fi
    done
  done
}

find_uv() {
  command -v uv || { [ -x "$root/.uv/bin/uv" ] && echo "$root/.uv/bin/uv"; } || true
}

install_private_uv() {
  say "installing uv into $root/.uv, to set up a recent Python"
  python3 -m pip install --quiet --disable-pip-version-check --target "$root/.uv" uv >&2 ||
    curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$root/.uv/bin" sh >&2 ||
    true
  [ -x "$root/.uv/bin/uv" ] || fail "could not install uv. Install Python 3.11 or later, or uv."
}

make_venv() {
  rm -rf "$venv"
  python=$(find_python)
  if [ -z "$(find_uv)" ]; then
    # Debian ships Python without its venv module.
    if [ -n "$python" ] && "$python" -m venv "$venv" >/dev/null 2>&1; then return; fi
    rm -rf "$venv"
    install_private_uv
  fi
  if [ -z "$python" ]; then
    python=3.12
    if [ "$(uname -s)" = Darwin ]; then python=cpython-3.12-macos-aarch64-none; fi
  fi
  "$(find_uv)" venv --quiet --python "$python" "$venv" >&2 ||
    fail "uv could not get Python. Check the network, or install Python 3.11 or later."
}

install_into_venv() {
  uv=$(find_uv)
  if [ -n "$uv" ]; then
    "$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --editable "$1"
  else
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$venv/bin/python" -m ensurepip
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$1"
  fi
}

# set_up [EXTRA]
set_up() {
  if [ "$(uname -s)" = Darwin ] && [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ]; then
    fail "MLX needs a Mac with Apple Silicon."
  fi
  stamp="$venv/installed-${1:-base}"
  # The path counts too: an environment stops working when its folder moves.
  wanted="$root $(cksum <"$root/pyproject.toml")"
  # Every extra includes the base install, and dev includes every extra.
  for found in "$venv/installed-dev" "$venv/installed-"${1:-*}; do
    if [ -x "$venv/bin/python" ] && [ "$(cat "$found" 2>/dev/null)" = "$wanted" ]; then return; fi
  done
  say "setting up $venv${1:+ for $1} (once)"
  if ! suitable_python "$venv/bin/python" || ! grep -qF "$venv" "$venv/bin/activate"; then
    make_venv
  fi
  install_into_venv "$root${1:+[$1]}" >&2 ||
    fail "the install failed. Check the network and run again. MLX needs macOS 14 or glibc 2.35."
  echo "$wanted" >"$stamp"
}
