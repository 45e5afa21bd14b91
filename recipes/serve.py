"""Serve a model through OpenAI's API."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from inkgpt.modeling.kernels.hardware import bound_kernel_cache
from inkgpt.recipes.assistant.checks import CheckArguments, Checks
from inkgpt.recipes.assistant.listening import ListeningArguments, url_of
from inkgpt.recipes.assistant.responder import DefaultSampling, ResponderArguments, check_local, open_responder
from inkgpt.recipes.command_line import command, flag, parse_arguments
from inkgpt.recipes.extras import require_extra

logger = logging.getLogger("inkgpt.recipes.serve")


@dataclass
class ServeArguments(ListeningArguments):
    served_model_name: str | None = flag(None, "The name that clients see. Left out: --model_name_or_path.")


@command
def main(argv: Sequence[str] | None = None) -> None:
    args, model, sampling, check_args = parse_arguments(
        ServeArguments, ResponderArguments, DefaultSampling, CheckArguments, argv=argv
    )
    require_extra("serve", "fastapi", "uvicorn")
    from inkgpt.recipes.assistant.access import listen
    from inkgpt.recipes.assistant.server import build_api

    bound_kernel_cache()
    with args.bind() as listener:
        check_local(model.model_name_or_path)
        with open_responder(model, sampling, Checks.load(check_args, model.trust_remote_code)) as responder:
            logger.info("Serving at %s/v1", url_of(listener))
            listen(build_api(responder, args.served_model_name or model.model_name_or_path), listener, args.api_key)


if __name__ == "__main__":
    main()
