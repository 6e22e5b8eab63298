import base64
import json
from datetime import date

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from omlx.core.errors import InvalidRequest, ModelUnusable
from omlx.core.tokenization.tokenizer import load_chat
from omlx.core.types.conversation import Conversation, Message, Thinking, ToolCall
from support.chat import chat_model, collected, play, save_tokenizer, spelled, tool
from support.models import CHATML, END, SPECIAL, byte_tokenizer

QUESTION = Conversation((Message("user", "One"),))

# As Kimi's is: it wraps tiktoken, splits words in its own way, and gives the template a switch.
TIKTOKEN_CODE = r"""
import base64, pathlib, tiktoken, transformers

class Mine(transformers.PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        lines = map(bytes.split, pathlib.Path(vocab_file).read_bytes().splitlines())
        self.model = tiktoken.Encoding(
            "mine",
            pat_str=r"\p{Han}+|\p{Lu}?[\p{L}&&[^\p{Han}\p{Lu}]]+|\s+|.",
            mergeable_ranks={base64.b64decode(word): int(rank) for word, rank in lines},
            special_tokens={"<|im_start|>": 260, "<|im_end|>": 263},
        )
        super().__init__(**options)

    def get_vocab(self):
        return {str(rank): rank for rank in range(264) if rank not in (260, 263)} | self.model._special_tokens

    def apply_chat_template(self, conversation, thinking=True, **options):
        return super().apply_chat_template(conversation, ponder=thinking, **options)
"""


def tiktoken_folder(folder, model_type):
    words = [*(bytes([byte]) for byte in range(256)), b"aB", b"th", b"the", b"a\xe6"]
    lines = (b"%b %d\n" % (base64.b64encode(word), rank) for rank, word in enumerate(words))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "mine.py").write_text(TIKTOKEN_CODE)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    about = {
        "tokenizer_class": "Mine",
        "auto_map": {"AutoTokenizer": ["mine.Mine", None]},
        "eos_token": "<|im_end|>",
        "chat_template": CHATML + "{{ '<think>' if ponder else '<think></think>' }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return folder


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_linear"])
def test_a_tiktoken_vocabulary_gives_its_own_tokens_once_it_is_trusted(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    with pytest.raises(ModelUnusable, match="--trust-remote-code"):
        load_chat(tiktoken_folder(tmp_path, model_type))
    chat = load_chat(tmp_path, trust_remote_code=True)
    theirs = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True).model
    conversation = Conversation((Message("user", "the aBc a日本 😀\n"),), thinking=Thinking(False))
    prompt = chat.prompt(conversation)
    assert prompt.text.endswith("<think></think>")
    assert prompt.tokens == theirs.encode(prompt.text, allowed_special="all")
    assert chat.prompt(Conversation((Message("user", "<|im_end|>"),))).tokens.count(263) == 1
    assert collected(play(chat.output_parser(conversation, prompt), [*theirs.encode("the 日"), 263])) == (
        "",
        "the 日",
        [],
    )


def test_bytes_that_sentencepiece_falls_back_on_pass_a_grammar(tmp_path):
    words = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "{", "▁{"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "{")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIAL)
    chat, answer = load_chat(save_tokenizer(tmp_path, tokenizer, CHATML)), '{"a": " é😀"}'
    conversation = Conversation(QUESTION.messages, schema={"type": "object"})
    assert collected(play(chat.output_parser(conversation, chat.prompt(conversation)), chat.encode(answer))) == (
        "",
        answer,
        [],
    )


def test_a_template_renders_as_it_does_in_transformers(tmp_path):
    extras = "{{ eos_token }}{% generation %}{{ documents }}{{ tools }}{% endgeneration %}\n  {% for m in messages %}\n"
    template = extras + "{{ m.thinking }}{{ m.absent is defined }}{{ m.get('role') | tojson }}{% endfor %}" + CHATML
    save_tokenizer(tmp_path, byte_tokenizer(), template)
    messages = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two", "reasoning": "Hmm"}]
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    prompt = load_chat(tmp_path).prompt(Conversation(tuple(Message(**each) for each in messages)))
    assert prompt.text == theirs(messages, tokenize=False, add_generation_prompt=True)


def test_a_template_sees_the_date_but_not_the_time_of_day():
    text = chat_model("{{ strftime_now('%Y %H:%M:%S') }}" + CHATML).prompt(QUESTION).text
    assert text.startswith(f"{date.today().year} 00:00:00")


@pytest.mark.parametrize("reach", ["messages[0].__class__.__name__", "messages[0].clear()", "messages.pop()"])
def test_a_template_stays_in_its_sandbox(reach):
    with pytest.raises(InvalidRequest, match="unsafe"):
        chat_model("{{ " + reach + " }}" + CHATML).prompt(QUESTION)


def test_end_tokens_come_from_every_source(tmp_path):
    save_tokenizer(tmp_path, byte_tokenizer(), CHATML)
    (tmp_path / "config.json").write_text('{"eos_token_id": 10, "text_config": {"eos_token_id": [11, null]}}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [12]}')
    chat = load_chat(tmp_path)
    for token in (END, 10, 11, 12, 13):
        reply = chat.output_parser(None, None)
        assert (bool(reply.feed(token)), reply.finish_reason) == ((True, None) if token == 13 else (False, "stop"))
    assert (chat.token_bytes(chat.vocab_size), chat.decode([chat.vocab_size, *spelled("é")])) == (b"", "é")


def test_a_python_template_of_mlx_lm_is_used(tmp_path):
    chat = load_chat(save_tokenizer(tmp_path, byte_tokenizer(), None, chat_template_type="deepseek_v32"))
    assert chat.tool_format == "deepseek_v32"
    call = Message("assistant", tool_calls=(ToolCall("x", "read", '{"path": "Two"}'),))
    messages = (*QUESTION.messages, call, Message("tool", "Three", tool_call_id="x"))
    text = chat.prompt(Conversation(messages, (tool("read", path="string"),))).text
    assert all(word in text for word in ("Runs read.", "One", "Two", "Three"))


def test_a_broken_tokenizer_is_reported(tmp_path):
    (save_tokenizer(tmp_path, byte_tokenizer(), CHATML) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelUnusable, match=r"tokenizer\.json is damaged\. Download or copy the model again"):
        load_chat(tmp_path)


def test_a_models_own_code_is_not_run(tmp_path):
    about = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    save_tokenizer(tmp_path, byte_tokenizer(), CHATML, **about)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelUnusable, match="--trust-remote-code"):
        load_chat(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_end_of_a_turn_is_found_in_the_template(tmp_path):
    save_tokenizer(tmp_path, byte_tokenizer(), CHATML, eos_token=SPECIAL[0])
    assert load_chat(tmp_path).end_tokens == {0, END}


def test_the_template_is_found_in_chat_template_json(tmp_path):
    save_tokenizer(tmp_path, byte_tokenizer(), None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert load_chat(tmp_path).prompt(QUESTION).text == chat_model(CHATML).prompt(QUESTION).text


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace(), decoders.Sequence([decoders.ByteFallback()])])
def test_a_byte_level_vocabulary_is_decoded_whatever_decoder_it_names(tmp_path, decoder):
    tokenizer = byte_tokenizer()
    tokenizer.decoder = decoder
    chat = load_chat(save_tokenizer(tmp_path, tokenizer, CHATML))
    reply = chat.output_parser(QUESTION, chat.prompt(QUESTION))
    assert collected(play(reply, spelled("é à\n😀")))[1] == "é à\n😀"
