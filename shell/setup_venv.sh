#!/usr/bin/env bash
# Sourced by the other scripts: `use_venv EXTRAS` makes .venv (or $VENV), installs the project and activates it.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_venv() {
  local venv=${VENV:-$ROOT/.venv} python=${PYTHON:-python3} extras=${1:+[$1]}
  local stamp=$venv/.installed-${1:-base}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "grpo-train needs Python 3.11 or newer. Name one with PYTHON=python3.11." >&2
    exit 2
  fi
  unset PYTHONDONTWRITEBYTECODE # without bytecode every start takes several times as long
  [ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
  if ! cmp -s "$ROOT/setup.cfg" "$stamp"; then
    echo "Installing into $venv; the first time takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet torch==2.13.0
    "$venv/bin/python" -m pip install --quiet --editable "$ROOT$extras"
    cp "$ROOT/setup.cfg" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
