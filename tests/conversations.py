"""An agent's conversation, and the ways in which a client can change it. Each has text that no other has."""

import secrets
from copy import deepcopy

from tests.rig import until, words


def new_text(tokens):
    return words(tokens, secrets.token_hex())


def new_tool(name):
    return {"name": name, "description": new_text(100), "input_schema": {"type": "object", "properties": {}}}


class Conversation:
    """A conversation in any API that has messages. Tests change its attributes between turns."""

    def __init__(self, r, model, dialect="messages", session="one", headers=None, **fields):
        self.r = r
        self.dialect = dialect
        self.session = session
        self.headers = headers or {}
        self.fields = {"model": model, "stream": True, **fields}
        self.tools = [new_tool("read"), new_tool("write")]
        self.system = new_text(1000)
        self.messages = []

    def body(self):
        messages = deepcopy(self.messages)
        if self.dialect == "messages":
            return {"tools": self.tools, "system": self.system, "messages": messages, "max_tokens": 4, **self.fields}
        functions = [
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in self.tools
        ]
        if self.dialect == "responses":
            tools = [{"type": "function", **function} for function in functions]
            prompt = {"tools": tools, "instructions": self.system, "input": messages}
            return {**prompt, "max_output_tokens": 4, **self.fields}
        tools = [{"type": "function", "function": function} for function in functions]
        messages.insert(0, {"role": "system", "content": self.system})
        return {"tools": tools, "messages": messages, "max_tokens": 4, **self.fields}

    async def turn(self, tokens=100, reminder=False):
        """Add a reply, a user's message of this length and maybe a system message. Return the turn's record."""
        if self.messages:
            self.messages.append({"role": "assistant", "content": new_text(30)})
        self.messages.append({"role": "user", "content": new_text(tokens)})
        if reminder:
            self.messages.append({"role": "system", "content": new_text(20)})
        return await self.send()

    async def send(self):
        """Send the conversation as it is, and return the router's record of it. `r.records` must gain each record."""
        request_id = secrets.token_hex()
        headers = {**self.headers, "x-request-id": request_id}
        answer = await self.r.ask(self.dialect, self.body(), self.session, headers)
        assert answer.status == 200, answer.data
        await until(lambda: any(record.request_id == request_id for record in self.r.records))
        return next(record for record in self.r.records if record.request_id == request_id)

    async def begin(self):
        """Send three turns, which come to about 7,500 tokens. Return the last one's record."""
        for _ in range(3):
            record = await self.turn(2000)
            assert record.miss_cause is None
        return record


async def fill_the_gpu(r, model):
    """Send 30,000 tokens in other sessions."""
    for number in range(5):
        await Conversation(r, model, session=f"filler {number}").turn(5000)


def date_the_system_prompt(conversation):
    conversation.system = f"It is {secrets.token_hex(4)}.{conversation.system}"


def swap_the_tools(conversation):
    conversation.tools.reverse()


def add_a_tool(conversation):
    conversation.tools.append(new_tool("search"))


def clear_the_second_question(conversation):
    conversation.messages[2]["content"] = "[cleared]"


def edit_the_first_question(conversation):
    conversation.messages[0]["content"] = "Today. " + conversation.messages[0]["content"]


def drop_the_first_turn(conversation):
    del conversation.messages[:2]


def change_the_salt(conversation):
    conversation.fields["cache_salt"] = secrets.token_hex()


CHANGES = [
    (date_the_system_prompt, "system_changed", None),
    (swap_the_tools, "tools_changed", None),
    (add_a_tool, "tools_changed", None),
    (edit_the_first_question, "message_changed", 1),
    (clear_the_second_question, "message_changed", 3),
    (drop_the_first_turn, "message_changed", 1),
    (change_the_salt, "options_changed", None),
]
"""Each change, with the cause and the message that the router must name. A chat's system prompt is one more message."""


async def assert_change_is_named(conversation, change, cause, message):
    """Begin a conversation and make a change. Only the next turn misses, and it loses nearly all that it computes."""
    await conversation.begin()
    await conversation.turn(1000)
    change(conversation)
    record = await conversation.turn()
    assert record.miss_cause == cause
    assert record.changed_message == (message and message + (conversation.dialect == "chat"))
    computed = record.prompt_tokens - record.cached_tokens
    assert computed - 900 < record.lost_tokens <= computed
    assert record.lost_gpu_s > 0
    assert (await conversation.turn()).miss_cause is None
