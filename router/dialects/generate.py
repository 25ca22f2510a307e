"""SGLang's own `/generate`."""

from typing import Any

from router.core import Usage
from router.dialects.base import Dialect, Event, counted
from router.dialects.body import Body, Edits
from router.dialects.json_text import as_dict
from router.dialects.prompt import Prompt, PromptReader


class Generate(Dialect):
    generates = computes = True
    names_model = False
    keywords = (b'"finish_reason":{', b'"finish_reason": {', b"[DONE]", b'"error"')

    def prompt(self, body: Body, seed: int, reader: PromptReader) -> Prompt:
        return reader.plain(body.get("input_ids") or body.get("text"), seed)

    def may_hand_off(self, body: Body) -> bool:
        sampling = body.get("sampling_params") or {}
        return isinstance(sampling, dict) and sampling.get("n") in (None, 1)

    def reads_cache(self, body: Body) -> bool:
        return not body.flag("return_logprob") or body.get("logprob_start_len") in (None, -1)

    def one_token(self, body: Body) -> Edits:
        return {"stream": False, "sampling_params": {"max_new_tokens": 1, "ignore_eos": True}}

    def usage(self, document: dict[str, Any]) -> Usage:
        meta = as_dict(document.get("meta_info"))
        output = meta.get("completion_tokens") if meta.get("finish_reason") else None
        return counted(meta.get("prompt_tokens"), output, meta.get("cached_tokens"))

    def aborted(self, document: dict[str, Any]) -> bool:
        return as_dict(as_dict(document.get("meta_info")).get("finish_reason")).get("type") == "abort"

    def classify(self, event: dict[str, Any]) -> Event:
        return Event.ERROR if event.get("error") else Event.TOKEN
