"""A `Subject` as a model of lm-evaluation-harness."""

import json
from collections import defaultdict
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from inkgpt.modeling.inference.settings import SAMPLING_FIELDS
from inkgpt.recipes.evaluation.language_modelling import token_log_probs
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.typos import with_typos


class HarnessModel(LM):
    """Gives the figures of `lm_eval --model hf`. `max_new_tokens` replaces each task's own limit."""

    def __init__(self, subject: Subject, *, typo_rate: float = 0.0, max_new_tokens: int | None = None) -> None:
        super().__init__()
        self.subject, self.typo_rate, self.max_new_tokens = subject, typo_rate, max_new_tokens

    def typed(self, context: str) -> str:
        return with_typos(context, self.typo_rate) if self.typo_rate else context

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        encoded = [self.subject.continuation(self.typed(request.args[0]), request.args[1]) for request in requests]
        return [(sum(scores.log_probs), scores.is_greedy) for scores in self.subject.score(encoded)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """The harness's windows do not overlap."""
        return [sum(token_log_probs(self.subject, request.args[0], self.subject.max_length)) for request in requests]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        replies: dict[int, str] = {}
        for options, indices in alike.items():
            prompts = [self.typed(requests[index].args[0]) for index in indices]
            texts, _ = self.subject.generate(prompts, **self.settings(json.loads(options)))
            replies.update(zip(indices, texts, strict=True))
        return [replies[index] for index in range(len(requests))]

    def settings(self, options: dict[str, Any]) -> dict[str, Any]:
        fields = dict(normalize_gen_kwargs(options))
        limit, stops = fields.pop("max_gen_toks"), fields.pop("until")
        unused = () if fields["do_sample"] else SAMPLING_FIELDS
        fields = {
            name: value for name, value in fields.items() if name not in unused and (name, value) != ("num_beams", 1)
        }
        return fields | {
            "max_new_tokens": self.max_new_tokens or limit,
            "stop_strings": list(filter(None, stops)),
            "seed": 0,
        }
