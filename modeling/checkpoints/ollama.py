"""An Ollama Modelfile for a GGUF file. Ollama's templates are Go's, so the Jinja one is rebuilt from what it writes."""

import json
import re
from string import Template

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from inkgpt.modeling.checkpoints.families import NotConvertible
from inkgpt.tokenizer import stop_token_ids
from inkgpt.tokenizer.rendering import leading_ids

MARK = "MARKoftheMESSAGE"
ROLES = {"s": "system", "u": "user", "a": "assistant"}
LONGEST_CONTEXT = 4096  # Ollama sets aside memory for all of it
GO_TEMPLATE = Template("""\
{{- if .System }}{{ $before_system }}{{ .System }}{{ $after_system }}{{ else }}{{ $without_system }}{{ end }}
{{- $$answered := false }}
{{- range .Messages }}
  {{- if eq .Role "user" }}{{ if $$answered }}{{ $after_answer }}{{ end }}{{ .Content }}{{ $$answered = false }}
  {{- else if eq .Role "assistant" }}{{ $before_answer }}{{ .Content }}{{ $$answered = true }}
  {{- end }}
{{- end }}
{{- if not $$answered }}{{ $ending }}{{ end }}""")


def modelfile(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, gguf_name: str) -> str:
    stops = filter(None, tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer, model.generation_config)))
    lines = [
        f"FROM ./{gguf_name}",
        f'TEMPLATE """{go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}"}"""',
        f"PARAMETER num_ctx {min(model.config.max_position_embeddings, LONGEST_CONTEXT)}",
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable()),
    ]
    return "\n".join(lines) + "\n"


def go_template(tokenizer: PreTrainedTokenizerBase) -> str:
    try:
        before_system, after_system, before_answer, after_answer, ending = gaps(tokenizer, "suau")
        without_system = gaps(tokenizer, "u")[0]
        regular = gaps(tokenizer, "uauau") == [without_system, *[before_answer, after_answer] * 2, ending]
    except (TemplateError, ValueError) as error:
        raise NotConvertible(f"the chat template fails on a plain conversation: {error}") from error
    if not regular:
        raise NotConvertible("the chat template does not write every turn in the same way")
    bos = tokenizer.bos_token if starts_with_bos(tokenizer) else ""  # which Ollama adds by itself
    texts = {
        "before_system": before_system.removeprefix(bos),
        "without_system": without_system.removeprefix(bos),
        "after_system": after_system,
        "before_answer": before_answer,
        "after_answer": after_answer,
        "ending": ending,
    }
    return GO_TEMPLATE.substitute({name: go_string(text) for name, text in texts.items()})


def go_string(text: str) -> str:
    """Ollama's parser drops what is not printable, such as a full-width space, so that is escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: found[0] if found[0].isprintable() else f"\\U{ord(found[0]):08x}", quoted)


def gaps(tokenizer: PreTrainedTokenizerBase, roles: str) -> list[str]:
    """What the template writes before, between and after the messages, which are given by their roles' initials."""
    messages = [{"role": ROLES[initial], "content": MARK} for initial in roles]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(MARK)


def starts_with_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether llama.cpp should put BOS before every prompt. It then takes off the template's own."""
    if not leading_ids(tokenizer):
        return False
    return not tokenizer.chat_template or gaps(tokenizer, "u")[0].startswith(tokenizer.bos_token)
