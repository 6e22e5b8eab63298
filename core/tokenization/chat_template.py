"""Runs a model's chat template: normalised messages and tools go in, and the prompt's text comes out.

The output is that of transformers' `apply_chat_template`, except that the time of day is always midnight. Rendering is
faster on long conversations, and has a deadline.
"""

import inspect
import time
from collections.abc import Callable
from datetime import date
from functools import cache, partial
from types import ModuleType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from omlx.core.errors import InvalidRequest, TooSlow
from omlx.core.tokenization.normalise import ChatTemplate, Entry

MAX_SECONDS = 20
_DEADLINE = "omlx deadline"


def python_template(module: ModuleType) -> ChatTemplate:
    return ChatTemplate(partial(_render, module.apply_chat_template), inspect.getsource(module))


def jinja_template(tokenizer: Any) -> ChatTemplate:
    source = tokenizer.chat_template
    if type(tokenizer).apply_chat_template is _standard_apply():
        apply = partial(_apply, tokenizer, **tokenizer.special_tokens_map, documents=None)
    else:  # The model's own tokenizer code prepares the template's variables.
        apply = partial(tokenizer.apply_chat_template, tokenize=False)
    return ChatTemplate(partial(_render, apply), "".join(source.values()) if isinstance(source, dict) else source)


def _render(
    apply: Callable[..., str], messages: list[Entry], tools: list[Entry] | None, options: dict[str, Any]
) -> str:
    if reserved := options.keys() & _reserved():
        raise InvalidRequest(
            f"{min(reserved)!r} is not an option of the template. Leave it out.", "chat_template_kwargs"
        )
    declared = {} if tools is None else {"tools": tools}
    try:
        return apply(messages, add_generation_prompt=True, **declared, **options)
    except TooSlow:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        problem = f"The model's chat template refused the conversation: {error}"
        raise InvalidRequest(problem, "messages", quoted=str(error)) from error


def _standard_apply() -> Any:
    from transformers import PreTrainedTokenizerBase

    return PreTrainedTokenizerBase.apply_chat_template


@cache
def _reserved() -> set[str]:
    """Return the names that cannot be template options. With `chat_template`, a request could run its own template."""
    return {"messages", *inspect.signature(_standard_apply()).parameters}


def _apply(tokenizer: Any, messages: list[Entry], /, tools: list[Entry] | None = None, **variables: Any) -> str:
    messages = [each | {"thinking": each["reasoning"]} if "reasoning" in each else each for each in messages]
    deadline = {_DEADLINE: time.thread_time() + MAX_SECONDS}
    render = partial(_compiled(tokenizer.get_chat_template(None, tools)).render, variables, tools=tools, **deadline)
    try:
        return render(messages=messages)
    except jinja2.TemplateRuntimeError as error:
        if "non-namespace" not in str(error):
            raise
        # Templates written for llama.cpp assign to a message's fields, which Jinja allows only on a namespace.
        return render(messages=[Namespace(each) for each in messages])


@cache
def _compiled(source: str) -> jinja2.Template:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    theirs = _compile_jinja_template("").environment
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[*map(type, theirs.extensions.values())])
    sandbox.filters.update(theirs.filters, check_deadline=_check_deadline)
    # A prompt that contains the time of day would never hit the prefix cache.
    sandbox.globals.update(theirs.globals, strftime_now=lambda format: date.today().strftime(format))
    tree = sandbox.parse(source)
    for loop in tree.find_all(nodes.For):
        _add_break(loop)
        loop.iter = nodes.Filter(loop.iter, "check_deadline", [], [], None, None, lineno=loop.lineno)
    return sandbox.from_string(tree)


@jinja2.pass_context
def _check_deadline(context: Context, items: Any) -> Any:
    """Raise TooSlow at the start of a loop if time is up. Some templates are quadratic in the number of messages."""
    if time.thread_time() > context[_DEADLINE]:
        raise TooSlow(f"The model's chat template takes over {MAX_SECONDS} s for so many messages. Drop the oldest.")
    return items


def _add_break(loop: nodes.For) -> None:
    """Add a `break` to a loop that a flag stops, as in `{% for … %}{% if not ns.found %}…{% endif %}{% endfor %}`.

    Templates written without `break`, such as Gemma 4's, would otherwise scan the whole history for each message.
    """
    match loop:
        case nodes.For(body=[nodes.If() as branch], else_=[], test=None):
            match branch.test.node if isinstance(branch.test, nodes.Not) else branch.test:
                case nodes.Getattr(node=nodes.Name(name=name)) if name not in {"loop", *_names(loop.target)}:
                    # An iteration that runs nothing cannot change the flag, so no later iteration runs anything.
                    if not branch.body:
                        branch.body = [nodes.Break(lineno=branch.lineno)]
                    elif not (branch.elif_ or branch.else_):
                        branch.else_ = [nodes.Break(lineno=branch.lineno)]


def _names(target: nodes.Node) -> list[str]:
    return [each.name for each in (target, *target.find_all(nodes.Name)) if isinstance(each, nodes.Name)]


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with fast paths for the attribute lookups that dominate a long conversation's rendering."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and not hasattr(obj, attribute):
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._safe:
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]
