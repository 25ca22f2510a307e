#!/usr/bin/env bash
# Puts the real clients in .tools. Needs npm, and takes nginx from the system.
set -euo pipefail

CLAUDE_CODE=2.1.358
CODEX=0.177.3
OPENCODE=1.19.5
LITELLM=1.108.22
SDKS=(
    openai@7.79.0 @anthropic-ai/sdk@1.25.0 zod@4.6.7
    @langchain/core@1.5.1 @langchain/openai@1.8.5 @langchain/anthropic@1.6.6
    ai@7.1.5 @ai-sdk/openai@4.0.133 @ai-sdk/openai-compatible@3.0.103 @ai-sdk/anthropic@4.0.119
)

tools="$(cd "$(dirname "$0")/../../.." && pwd)/.tools"

. "$(dirname "$0")/../needs.sh"
needs "On Debian: apt-get install nodejs npm nginx util-linux iproute2" node npm nginx unshare ip
needs_venv
if [ "$(node -p 'parseInt(process.versions.node)')" -lt 20 ]; then
    echo "This suite needs Node.js 20 or later. See https://nodejs.org/en/download" >&2
    exit 2
fi
if ! bash "$(dirname "$0")/isolated.sh" true; then
    echo "This suite needs a network namespace. Run it as root, or allow unprivileged user namespaces." >&2
    exit 2
fi

if [ ! -e "$tools/claude-code/installed-$CLAUDE_CODE" ]; then
    npm install --prefix "$tools/claude-code" --no-audit --no-fund "@anthropic-ai/claude-code@$CLAUDE_CODE"
    touch "$tools/claude-code/installed-$CLAUDE_CODE"
fi

if [ ! -e "$tools/agents/installed-$CODEX-$OPENCODE" ]; then
    npm install --prefix "$tools/agents" --no-audit --no-fund \
        "@openai/codex@$CODEX" "opencode-ai@$OPENCODE"
    touch "$tools/agents/installed-$CODEX-$OPENCODE"
fi

if [ "$(cat "$tools/sdks/installed" 2>/dev/null)" != "${SDKS[*]}" ]; then
    npm install --prefix "$tools/sdks" --no-audit --no-fund --save-exact "${SDKS[@]}"
    echo "${SDKS[*]}" >"$tools/sdks/installed"
fi

if [ ! -e "$tools/litellm/installed-$LITELLM" ]; then
    "${PYTHON:-python3}" -m venv "$tools/litellm"
    "$tools/litellm/bin/pip" install -q --no-compile "litellm[proxy]==$LITELLM"
    touch "$tools/litellm/installed-$LITELLM"
fi
