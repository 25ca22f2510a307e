"""Reads a model's files from Hugging Face's cache, or downloads them from the hub.

`huggingface_hub` (2.9) does this job worse, since `router deploy` does it too:

- It reads HF_HOME and HF_HUB_OFFLINE as it is imported. For those of node.env we would still have to find the cache
  and the saved token ourselves, which is most of this file.
- On a node with no route to the hub, it retries for 23 s before it says so.
- It writes files and locks into the cache. Under `sudo`, the engines' user could then not download the weights there.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from loadgen.profiles import EstimateError

DEFAULT_ENDPOINT = "https://huggingface.co"
TIMEOUT_S = 15
_OR_GIVE_A_FOLDER = "or give a folder that holds its config.json"
_ADVICE_BY_STATUS = {
    401: "it is gated, private or misspelt. Check the name and set HF_TOKEN",
    403: "it is gated, or blocked on this network. Get access on its page and set HF_TOKEN",
    404: "there is no such model, or it has no config.json. Check the name",
}


class Hub:
    """The hub and its local cache, as the HF_* variables in `env` describe them to the engines too."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        default_home = Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
        self._home = Path(env.get("HF_HOME") or default_home).expanduser()
        self._cache = Path(env.get("HF_HUB_CACHE") or self._home / "hub")

    def cached_file(self, model: str, file: str) -> Path | None:
        """Return the newest cached copy of one of the model's files, if there is one."""
        folder = self._cache / f"models--{model.replace('/', '--')}"
        return max(folder.glob(f"snapshots/*/{file}"), key=lambda copy: copy.lstat().st_mtime, default=None)

    def download(self, model: str, file: str, max_bytes: int) -> bytes:
        """Return up to `max_bytes` of one of the model's files."""
        if self._env.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
            raise EstimateError(
                f"{model} is not in {self._cache}, and HF_HUB_OFFLINE is set; unset it, {_OR_GIVE_A_FOLDER}"
            )
        endpoint = (self._env.get("HF_ENDPOINT") or DEFAULT_ENDPOINT).rstrip("/")
        token = self._token()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            request = Request(f"{endpoint}/{model}/resolve/main/{file}", headers=headers)
            with build_opener(_KeepTokenOnHub).open(request, timeout=TIMEOUT_S) as reply:
                content: bytes = reply.read(max_bytes)
        except HTTPError as error:
            advice = _ADVICE_BY_STATUS.get(error.code, "try again later")
            raise EstimateError(f"the hub answered {error.code} for {model}: {advice}, {_OR_GIVE_A_FOLDER}") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise EstimateError(
                f"cannot reach the hub for {model} ({cause}); check HF_ENDPOINT, {_OR_GIVE_A_FOLDER}"
            ) from None
        return content

    def _token(self) -> str:
        """Return HF_TOKEN, or else the token that `hf auth login` saved, or else an empty string."""
        token = self._env.get("HF_TOKEN", "")
        saved = self._home / "token"
        if not token and saved.is_file():
            token = saved.read_text()
        token = token.strip()
        # urllib would refuse such a header too, but its message would quote the token.
        if not re.fullmatch(r"[!-~]*", token):
            raise EstimateError("HF_TOKEN has a space or another odd character in it; copy it again")
        return token


class _KeepTokenOnHub(HTTPRedirectHandler):
    """Follows redirects, but drops the token when one leads to another host."""

    def redirect_request(self, req: Request, *args: Any, **kwargs: Any) -> Request | None:
        redirected = super().redirect_request(req, *args, **kwargs)
        if redirected and _origin(redirected) != _origin(req):
            redirected.remove_header("Authorization")
        return redirected


def _origin(request: Request) -> tuple[str, str]:
    url = urlsplit(request.full_url)
    return url.scheme, url.netloc
