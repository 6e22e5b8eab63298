"""Chat templates in the manner of the main model families, with the markers that their vocabularies hold."""

_SIGNATURES = "{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}"

# Calls are JSON in a wrapper. It takes any role anywhere, and never rewrites history.
HERMES = (
    "{% if tools %}<|im_start|>system\nFunctions:\n" + _SIGNATURES + "<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% else %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}"
    "{% endif %}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HERMES_MARKERS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

# A tag for each argument. The prompt opens reasoning, which is kept only since the last user message, and a system
# message anywhere but first is refused.
QWEN_XML = (
    "{% set seen = namespace(question=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}"
    "{% if seen.question < 0 %}{{ raise_exception('There is no question.') }}{% endif %}"
    "{% set system = messages[0].content | trim if messages[0].role == 'system' else '' %}"
    "{% if tools or system %}<|im_start|>system\n"
    "{% if tools %}Functions:\n" + _SIGNATURES + "{% endif %}{{ system }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}<|im_start|>user\n{{ m.content | trim }}<|im_end|>\n"
    "{% elif m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ m.content | trim }}\n</tool_response><|im_end|>\n"
    "{% elif m.role == 'assistant' %}<|im_start|>assistant\n"
    "{% if loop.index0 > seen.question %}<think>\n{{ m.reasoning_content | default('') | trim }}\n</think>\n\n"
    "{% endif %}{{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}{{ '\\n' if not loop.first else '\\n\\n' if m.content | trim }}"
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
    "{% endfor %}<|im_end|>\n"
    "{% elif m.role != 'system' or not loop.first %}{{ raise_exception('A system message can only come first.') }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}"
)
QWEN_MARKERS = (*HERMES_MARKERS, "<think>", "</think>")

# Reasoning, answer and calls are messages on channels. It takes an effort but has no switch, writes one call a turn,
# and silently drops a late system message.
HARMONY = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}\n"
    "{% if tools %}Functions:\n" + _SIGNATURES + "{% endif %}"
    "{{ messages[0].content if messages[0].role == 'system' }}<|end|>"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ m.name }}<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.role == 'assistant' and m.tool_calls %}"
    "{% set thought = m.reasoning_content or m.content %}"
    "{% if thought %}<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
HARMONY_MARKERS = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>")

# No system role and no tools, and the two roles must take turns.
ALTERNATING = (
    "{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
