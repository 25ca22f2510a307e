# For each suite's install.sh, which calls these before it downloads anything.

# needs "how to get them" PROGRAM...
needs() {
  local advice=$1 program missing=()
  for program in "${@:2}"; do
    PATH="$PATH:/usr/sbin:/sbin" command -v "$program" >/dev/null || missing+=("$program")
  done
  if [ ${#missing[@]} -gt 0 ]; then
    echo "This suite needs ${missing[*]}. $advice" >&2
    exit 2
  fi
}

needs_micromamba() {
  needs "See https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" micromamba
}

# needs_apt PACKAGE...: sets $sudo, for the suite to install them itself.
needs_apt() {
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  needs "Or install these yourself, by their Debian names: $*" apt-get $sudo
}

needs_venv() {
  needs "Install Python 3.11 or later, or set PYTHON." "${PYTHON:-python3}"
  if ! "${PYTHON:-python3}" -c 'import ensurepip, venv' 2>/dev/null; then
    echo "This suite needs Python's venv module. On Debian: apt-get install python3-venv" >&2
    exit 2
  fi
}
