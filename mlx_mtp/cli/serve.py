"""Serve OpenAI's and Anthropic's HTTP APIs. Answer and sampling flags are a request's defaults."""

import argparse
import os
import re
import signal
from dataclasses import replace
from importlib.util import find_spec

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import say
from mlx_mtp.errors import MTPError
from mlx_mtp.server.settings import Settings

_EXTRA = ("starlette", "uvicorn", "pydantic", "llguidance", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default=Settings.host, help="the address to listen on (default: %(default)s)")
    add(
        "--port",
        type=options.at_least(0),
        default=8080,
        help="0 takes any free one (default: %(default)s)",
    )
    add("--api-key", type=_key, metavar="KEY", help="refuse requests that lack it")
    for flag, kind, metavar, meaning in (
        ("--allow-host", str, "NAME", "another name that clients reach this server by"),
        ("--allow-origin", _origin, "URL", "a web page that may call the server, or *"),
        ("--ignore-field", str, "NAME", "a request field to pass over, such as text.verbosity"),
    ):
        add(
            flag,
            action="append",
            default=[],
            type=kind,
            metavar=metavar,
            help=f"{meaning}; may be repeated",
        )
    add(
        "--slots",
        type=options.at_least(1),
        default=Settings.slots,
        metavar="N",
        help="how many requests are answered at once (default: %(default)s)",
    )
    add(
        "--max-queue",
        type=options.at_least(0),
        default=Settings.max_queue,
        metavar="N",
        help="how many more may wait (default: %(default)s)",
    )
    add(
        "--prompt-cache-mb",
        type=options.at_least(0),
        metavar="N",
        help="the prefix cache's size; 0 turns it off (default: from the memory plan)",
    )
    parser.add_argument(
        "--max-tokens",
        type=options.at_least(1),
        metavar="N",
        help="for a request that sets no limit (default: until the context is full)",
    )
    options.add_template_arguments(parser)
    options.add_engine_arguments(parser)
    options.add_model_arguments(parser)
    options.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise MTPError(
            f"The server needs {', '.join(missing)}. In the project's folder, run "
            "`scripts/run serve`, or install '.[server]' with pip, pipx or uv tool."
        )
    from mlx_mtp.server.running import Server, listen

    # A mistyped value should not cost a download.
    options.check_engine_arguments(args)
    options.sampling_from(args, defaults={})
    settings = _settings(args)
    with listen(args.host, args.port, has_key=args.api_key is not None) as listener:
        model, tokenizer = options.load_from(args)
        options.report_idle_sampling_flags(args, model.default_sampling(False))
        settings = replace(settings, engine=options.engine_options(args))
        server = Server(model, tokenizer, settings, listener)

        def on_signal(*_: object) -> None:
            server.stop()
            # Not `say`: the signal may have arrived inside a write to stderr.
            os.write(2, b"mlx-mtp: finishing the open requests. Ctrl+C ends them now.\n")

        previous = {s: signal.signal(s, on_signal) for s in (signal.SIGINT, signal.SIGTERM)}
        say(
            f"serving {model.name} at {server.url}, with {args.slots} slots and a context of "
            f"{server.app.preparer.context_limit:,} tokens."
        )
        try:
            server.run()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    return 0


def _settings(args: argparse.Namespace) -> Settings:
    return Settings(
        host=args.host,
        api_key=args.api_key,
        allowed_hosts=tuple(args.allow_host),
        allowed_origins=tuple(args.allow_origin),
        ignored_fields=tuple(args.ignore_field),
        slots=args.slots,
        max_queue=args.max_queue,
        prompt_cache_bytes=None if args.prompt_cache_mb is None else args.prompt_cache_mb * 10**6,
        max_tokens=args.max_tokens,
        thinking_budget=args.thinking_budget,
        template_options=options.template_options(args),
        sampling=options.sampling_flags(args),
    )


def _key(text: str) -> str:
    # An unset shell variable must not leave the server open.
    if not re.fullmatch(r"[!-~]+", text):
        raise argparse.ArgumentTypeError("needs some ASCII characters, and no spaces")
    return text


def _origin(text: str) -> str:
    origin = text.lower().rstrip("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin):
        raise argparse.ArgumentTypeError("needs a scheme and a host, such as http://localhost:3000")
    return origin
