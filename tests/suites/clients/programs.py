"""The real clients, each with an empty environment and a scratch home, set up as docs/clients.md says."""

import asyncio
import json
import os
import secrets
import shutil
import signal
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from bench.processes import free_port
from loadgen.fleet import DEFAULT_MODEL

TOOLS = Path(__file__).parents[3] / ".tools"
AGENTS = TOOLS / "agents/node_modules/.bin"
CLAUDE = TOOLS / "claude-code/node_modules/.bin/claude"
CONTEXT = 131_072
ALIASES = {"claude-*": DEFAULT_MODEL}
KEY = f"sk-{secrets.token_hex(32)}"
"""LiteLLM will not start without a strong one."""


@asynccontextmanager
async def started(home, *command, output, **environment):
    path = f"{Path(shutil.which('node')).parent}:/usr/bin:/usr/sbin:/bin"
    environment |= {"HOME": str(home), "PATH": path}
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=home,
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=output,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def run(home, *command, **environment):
    """Run a command to its end, and return what it printed."""
    log = home / "output.log"
    with log.open("wb") as output:
        async with started(home, *command, output=output, **environment) as process:
            await process.wait()
    return log.read_text()


class ClaudeCode:
    shell = '[[call Bash {"command": "echo $((6 * 7))-lamps"}]]'
    delegate = '[[call Agent {"description": "Kites", "prompt": "Count kites.", "subagent_type": "general-purpose"}]]'

    def __init__(self, home, url, key="none", **environment):
        self.home = home
        self.session_id = str(uuid.uuid4())
        self._session = ("--session-id", self.session_id)
        self._environment = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": key,
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(CONTEXT),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "16384",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_TMPDIR": str(home / "tmp"),
            **environment,
        }

    async def say(self, text):
        session = self._session
        self._session = ("--resume", self.session_id)
        options = "--print", "--permission-mode", "default", "--allowedTools", "Bash", *session
        return await run(self.home, CLAUDE, *options, "--", text, **self._environment)


class Codex:
    shell = '[[call exec_command {"cmd": "echo $((6 * 7))-lamps"}]]'

    def __init__(self, home, url, idle_s=300, context=CONTEXT, **provider):
        self.home = home
        self._resume = ()
        provider = {"name": "router", "stream_idle_timeout_ms": idle_s * 1000, "stream_max_retries": 0, **provider}
        settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in provider.items())
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f"""
            model = "{DEFAULT_MODEL}"
            model_provider = "router"
            model_context_window = {context}

            [model_providers.router]
            base_url = "{url}/v1"
            wire_api = "responses"
            {settings}
        """)

    async def say(self, text):
        resume = self._resume
        self._resume = ("resume", "--last")
        return await run(self.home, AGENTS / "codex", "exec", "--skip-git-repo-check", *resume, text)


class OpenCode:
    shell = '[[call bash {"command": "echo $((6 * 7))-lamps", "description": "Counts"}]]'

    def __init__(self, home, url, idle_s=300):
        self.home = home
        self._resume = ()
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", **dict.fromkeys(("headerTimeout", "chunkTimeout"), idle_s * 1000)},
            "models": {DEFAULT_MODEL: {"limit": {"context": CONTEXT, "output": 8192}}},
        }
        config = {"model": f"router/{DEFAULT_MODEL}", "provider": {"router": provider}}
        (home / "opencode.json").write_text(json.dumps(config))

    async def say(self, text):
        resume = self._resume
        self._resume = ("--continue",)
        # One word to an argument: OpenCode would quote an argument that has spaces, and escape the quotes in it.
        return await self.command("run", *resume, "--", *text.split())

    async def command(self, *arguments):
        offline = dict.fromkeys(("OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_AUTOUPDATE"), "1")
        return await run(self.home, AGENTS / "opencode", *arguments, **offline)


@asynccontextmanager
async def _server(home, port, probe, *command, **environment):
    url = f"http://127.0.0.1:{port}"
    log = home / "server.log"
    with log.open("wb") as output:
        async with started(home, *command, output=output, **environment) as process, aiohttp.ClientSession() as client:
            while True:
                assert process.returncode is None, log.read_text()
                with suppress(aiohttp.ClientError):
                    async with client.get(url + probe):
                        break
                await asyncio.sleep(0.5)
            yield url


def nginx(home, upstream):
    """Start nginx with its defaults: buffered replies, HTTP/1.0 to the router, and a timeout after 60 s of silence."""
    port = free_port()
    folders = "".join(
        f"{kind}_temp_path {home}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (home / "nginx.conf").write_text(f"""
        daemon off; master_process off; user root; pid {home}/nginx.pid; events {{}}
        http {{
            access_log {home}/access.log; {folders}
            server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; }} }}
        }}
    """)
    return _server(home, port, "/health", "nginx", "-e", "stderr", "-c", home / "nginx.conf")


def litellm(home, upstream, **models):
    """Start LiteLLM with these model names, each with its `litellm_params`. Spend logs go to `home`/spend.jsonl."""
    port = free_port()
    common = {"model": f"hosted_vllm/{DEFAULT_MODEL}", "api_base": f"{upstream}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": name, "litellm_params": common | params} for name, params in models.items()],
        "router_settings": {"num_retries": 0},
        "general_settings": {"store_prompts_in_spend_logs": True},
        "litellm_settings": {"callbacks": "spend_logs.writer"},
    }
    (home / "litellm.yaml").write_text(json.dumps(config))
    shutil.copy(Path(__file__).with_name("spend_logs.py"), home)
    command = TOOLS / "litellm/bin/litellm", "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)
    return _server(
        home, port, "/health/liveliness", *command, LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_MASTER_KEY=KEY
    )
