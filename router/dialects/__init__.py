"""What clients speak. A new dialect is a file here and an entry below, which also puts its path on the allowlist."""

from router.dialects.base import Dialect
from router.dialects.chat import Chat, Completions
from router.dialects.generate import Generate
from router.dialects.messages import CountTokens, Messages
from router.dialects.responses import Responses

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": Chat("chat"),
    "/v1/completions": Completions("completions"),
    "/v1/responses": Responses("responses"),
    "/v1/messages": Messages("messages"),
    "/generate": Generate("generate"),
    "/v1/messages/count_tokens": CountTokens("count_tokens"),
    "/v1/embeddings": Dialect("embeddings"),
    "/tokenize": Dialect("tokenize"),
    "/detokenize": Dialect("detokenize"),
}
