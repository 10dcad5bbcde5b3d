"""Chat in the terminal, with speculation's figures live. Flags hold for this run only."""

import argparse
import os
import sys
from typing import TYPE_CHECKING, Any

from mlx_mtp.cli import options
from mlx_mtp.cli.terminal import say
from mlx_mtp.errors import MTPError

if TYPE_CHECKING:
    from mlx_mtp.tui.launch import Launch, ModelChoice

_WAIT_FOR_MODEL_S, _WAIT_FOR_SAVE_S = 1.0, 120.0
_ANSWER_OPTIONS = ("max_depth", "drafter", "kv_bits", "thinking_budget")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_answer_arguments(parser)
    parser.set_defaults(depth=None, max_tokens=None)  # so that saved settings hold unless given
    options.add_model_arguments(parser)
    options.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> int:
    launch = launch_from(args)
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        raise MTPError(
            'The chat needs a terminal. In a script, use `mlx-mtp generate --prompt "..."`.'
        )
    from mlx_mtp.tui.app import ChatApp

    app = ChatApp(launch)
    app.run()
    status = app.return_code or 0
    if not app.worker.join(_WAIT_FOR_MODEL_S) and app.worker.chat_caches.is_unsaved:
        say("saving this chat's cache, so that it resumes quickly (Ctrl+C skips)")
        app.worker.join(_WAIT_FOR_SAVE_S)
    if not app.worker.join(0):
        # It is in a step that cannot be stopped, such as a compile. The chat is already saved.
        sys.stdout.flush()
        os._exit(status)
    return status


def launch_from(args: argparse.Namespace) -> "Launch":
    """A mistyped value is refused here, before the screen opens."""
    from mlx_mtp.tui.launch import Launch
    from mlx_mtp.tui.settings import NUMBERS, Settings, template_changes

    flags = {name: getattr(args, name) for name in (*NUMBERS, "depth")}
    flags["system"] = args.system_prompt
    overrides = {name: value for name, value in flags.items() if value is not None}
    if args.max_tokens == -1:
        overrides["max_tokens"] = None
    if args.chat_template_config is not None or options.template_options(args):
        overrides |= template_changes(options.template_options(args))
    options.check_engine_arguments(args)
    Settings(**overrides)
    return Launch(
        model=_model_from(args),
        kernels=args.kernels,
        asks_before_download=not args.yes,
        overrides=overrides,
        memory=options.memory_options(args),
        draft_model=args.draft_model,
        answer_options={name: getattr(args, name) for name in _ANSWER_OPTIONS},
        logit_bias=args.logit_bias,
    )


def _model_from(args: argparse.Namespace) -> "ModelChoice | None":
    from mlx_mtp.tui.launch import ModelChoice

    given: dict[str, Any] = {
        name: value
        for name in ("head", "adapter_path", "revision")
        if (value := getattr(args, name)) is not None
    }
    if args.head_norms != "auto":
        given["head_norms"] = args.head_norms
    return ModelChoice(args.model, given) if args.model is not None or given else None
