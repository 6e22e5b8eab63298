"""One model's way of writing prompts and reading replies."""

from collections.abc import Callable, Sequence

from omlx.core.chat.conversation import Conversation
from omlx.core.chat.prompt import Prompt
from omlx.core.chat.reply import Reply
from omlx.core.chat.vocabulary import Vocabulary
from omlx.core.errors import InvalidRequest


class ChatModel:
    def __init__(self, vocabulary: Vocabulary, render: Callable[..., str] | None, tool_format: str | None) -> None:
        self._vocabulary = vocabulary
        self._render = render
        self.tool_format = tool_format
        self.vocab_size = vocabulary.size

    def prompt(self, conversation: Conversation) -> Prompt:
        if self._render is None:
            raise InvalidRequest("This model has no chat template. Send it text through /v1/completions.", "messages")
        messages = [{"role": message.role, "content": message.content} for message in conversation.messages]
        text = self._render(messages, add_generation_prompt=True)
        return Prompt(self._vocabulary.encode(text, bos=False), text=text)

    def reply(self, conversation: Conversation | None, prompt: Prompt, stop: Sequence[str] = ()) -> Reply:
        return Reply(self._vocabulary, stop)

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, bos=True)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token)
