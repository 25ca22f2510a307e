"""What clients speak: how the router reads their requests, and the replies that pass back to them.

- dialects/ has a class for each API, such as OpenAI's chat or Anthropic's messages, and the table of routes.
- A request's bytes become a `Body` (body.py, form.py), a `Prompt` of block hashes (prompt.py, with canonical.py,
  outline.py and parse_cache.py), and a session's name (session_names.py).
- A reply passes through a `ReplyReader` (reply_reader.py, with sse.py and cached_tokens.py).
- An `ApiError` (errors.py) is an error for a client, which its dialect puts into words.

This code runs for every request and every streamed chunk, so it parses as little as it can.
"""

from router.protocols.body import REMOVE, Body, Edits, encode_edits
from router.protocols.canonical import is_billing_block
from router.protocols.dialects import CHAT_PATH, COMPLETIONS_PATH, DIALECTS, MESSAGES_PATH, RESPONSES, RESPONSES_PATH
from router.protocols.dialects.base import Dialect
from router.protocols.errors import ABORTED, CONTEXT_EXCEEDED, MAX_TOKENS_EXCEEDED, ApiError, engine_error
from router.protocols.form import Form
from router.protocols.json_text import TooDeep, as_dict, dumps, try_loads
from router.protocols.prompt import Prompt, PromptReader
from router.protocols.reply_reader import ReplyReader
from router.protocols.session_names import SESSION_HEADERS, header_session_digest, session_digest, session_name
from router.protocols.sse import DONE_EVENT, KEEP_ALIVE_COMMENT, encode_event, with_reply_id
