#!/usr/bin/env bash
# Puts the real clients in .tools. Needs npm, and takes nginx from the system.
set -euo pipefail

CODEX=0.177.3
OPENCODE=1.19.5
LITELLM=1.108.22

tools="$(cd "$(dirname "$0")/../../.." && pwd)/.tools"

for program in npm nginx unshare ip; do
    if ! PATH="$PATH:/usr/sbin" command -v "$program" >/dev/null; then
        echo "$program is missing. On Debian: apt-get install npm nginx util-linux iproute2" >&2
        exit 2
    fi
done

if [ ! -e "$tools/agents/installed-$CODEX-$OPENCODE" ]; then
    npm install --prefix "$tools/agents" --no-audit --no-fund \
        "@openai/codex@$CODEX" "opencode-ai@$OPENCODE"
    touch "$tools/agents/installed-$CODEX-$OPENCODE"
fi

if [ ! -e "$tools/litellm/installed-$LITELLM" ]; then
    python3 -m venv "$tools/litellm"
    "$tools/litellm/bin/pip" install -q --no-compile "litellm[proxy]==$LITELLM"
    touch "$tools/litellm/installed-$LITELLM"
fi
