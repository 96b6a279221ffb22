"""`t5x-ru serve`"""

import argparse
import logging
import os
import socket

from t5x_ru.cli.arguments import MODEL_HELP, Commands, add_command, given, positive, whole
from t5x_ru.cli.generation import add_model_options, decoding_flags, load
from t5x_ru.decoding.options import MAX_STEPS
from t5x_ru.errors import UserError
from t5x_ru.serving.limits import ServerLimits

log = logging.getLogger(__name__)

KEY_VARIABLE = "T5X_RU_API_KEY"
_LIMITS = {
    "new_tokens": "of a summary",
    "beams": "or candidates",
    "queue": "documents that are not done yet",
    "body_bytes": "of a request",
    "kinds": "of search, each of which is compiled",
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "serve", "summarize over HTTP, and in a browser", run)
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"any other than this machine needs {KEY_VARIABLE}"
    )
    parser.add_argument(
        "--port", type=whole, default=8000, metavar="N", help="default: 8000; 0 for a free one"
    )
    parser.add_argument("--no-api-key", action="store_true", help="let anyone who reaches --host use it")
    group = parser.add_argument_group("limits on requests")
    for name, meaning in _LIMITS.items():
        default = getattr(ServerLimits, name)
        group.add_argument(
            f"--limit-{name.replace('_', '-')}",
            type=positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    add_model_options(parser)


def run(options: argparse.Namespace) -> None:
    from t5x_ru.serving.access import is_loopback
    from t5x_ru.serving.server import run_server
    from t5x_ru.serving.service import Service

    if options.limit_new_tokens > MAX_STEPS:
        raise UserError(f"--limit-new-tokens may be at most {MAX_STEPS}; lower it.")
    api_key, is_local = os.environ.get(KEY_VARIABLE), is_loopback(options.host)
    if not (is_local or api_key or options.no_api_key):
        raise UserError(
            f"Others can reach {options.host}; set a key in {KEY_VARIABLE}, or give --no-api-key."
        )
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port} ({error}); choose another."
        ) from None
    with listener:
        model = load(options.model, options)
        defaults = decoding_flags(options)
        own = model.options(**defaults)
        defaults |= given(options, "prefix", "max_input_tokens", "seed")
        limits = ServerLimits(
            input_tokens=model.input_limit(options.max_input_tokens),
            new_tokens=max(options.limit_new_tokens, own.steps),
            beams=options.limit_beams,
            queue=options.limit_queue,
            body_bytes=options.limit_body_bytes,
            kinds=options.limit_kinds,
        )
        service = Service(model, defaults, limits, options.batch_size)
        log.info("Warming up on port %d.", listener.getsockname()[1])
        run_server(service, listener, api_key, is_local)
