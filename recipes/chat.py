"""Talk with a model, in the terminal or on a page where replies can be compared and voted on."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from inkgpt.modeling.kernels.hardware import bound_kernel_cache
from inkgpt.modeling.loading import load_tokenizer
from inkgpt.recipes.assistant.checks import CheckArguments, Checks
from inkgpt.recipes.assistant.listening import ListeningArguments, url_of
from inkgpt.recipes.assistant.responder import DefaultSampling, ResponderArguments, check_local, open_responder
from inkgpt.recipes.assistant.terminal import converse
from inkgpt.recipes.assistant.votes import VoteFile
from inkgpt.recipes.command_line import command, flag, parse_arguments
from inkgpt.recipes.extras import require_extra
from inkgpt.tokenizer import encode_prompt

logger = logging.getLogger("inkgpt.recipes.chat")


@dataclass
class ChatArguments(ListeningArguments):
    port: int = flag(7860, "0 takes a free one.")
    web: bool = flag(False, "Serve a page, in place of talking in the terminal.")
    compare_with: str | None = flag(None, "The page's second model. Left out: two replies of the same model.")
    votes_file: str = flag("runs/chat/votes.jsonl", "The page adds each vote to this file, as a preference pair.")
    seed: int | None = flag(None, "Makes sampling repeatable.")


@command
def main(argv: Sequence[str] | None = None) -> None:
    args, model, sampling, check_args = parse_arguments(
        ChatArguments, ResponderArguments, DefaultSampling, CheckArguments, argv=argv
    )
    if args.compare_with and not args.web:
        raise ValueError("--compare_with needs --web")
    if args.web:
        require_extra("web", "gradio")
    names = list(filter(None, (model.model_name_or_path, args.compare_with)))
    for name in names:
        check_local(name)
        check_template(name, model)
    bound_kernel_cache()
    if args.seed is not None:
        torch.manual_seed(args.seed)

    if not args.web:
        checks = Checks.load(check_args, model.trust_remote_code)
        with open_responder(replace(model, batch_size=1), sampling, checks) as responder:
            return converse(responder)

    from inkgpt.recipes.assistant.access import listen
    from inkgpt.recipes.assistant.page import build_page

    votes = VoteFile(args.votes_file)
    with args.bind() as listener, ExitStack() as stack:
        checks = Checks.load(check_args, model.trust_remote_code)
        opening = (open_responder(replace(model, model_name_or_path=name), sampling, checks) for name in names)
        page = build_page(list(zip(names, map(stack.enter_context, opening), strict=True)), votes)
        logger.info("The page is at %s, and votes go to %s", url_of(listener), args.votes_file)
        return listen(page, listener, args.api_key)


def check_template(name: str, model: ResponderArguments) -> None:
    """Before the weights are read."""
    system = [{"role": "system", "content": model.system}] if model.system else []
    tokenizer = load_tokenizer(name, model.trust_remote_code)
    if not tokenizer.chat_template:
        raise ValueError(f"{name} has no chat template: fine-tune it with `inkgpt sft`, or use `inkgpt generate`")
    encode_prompt(tokenizer, [*system, {"role": "user", "content": "Hello"}])


if __name__ == "__main__":
    main()
