#!/usr/bin/env bash
# Puts atheris in .tools/fuzz, built for the Python in .venv.
set -euo pipefail
root="$(cd "$(dirname "$0")/../../.." && pwd)"
. "$(dirname "$0")/../needs.sh"
needs "Run it with: make fuzz" "$root/.venv/bin/python"

if [ ! -d "$root/.tools/fuzz/atheris" ] &&
  ! "$root/.venv/bin/python" -m pip install -q --only-binary :all: --target "$root/.tools/fuzz" atheris==3.0.0; then
  echo "This suite needs a wheel of atheris, which is built for Linux on x86-64 and Python 3.11 to 3.13." >&2
  exit 2
fi
