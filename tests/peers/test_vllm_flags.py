"""Each flag and parser name of `vllm serve` is taken, or is refused with what to do."""

import re
from unittest import mock

import pytest
import typer

from tests.cli.command import call
from tests.cli.test_parser_names import SILENT, renderer_for
from tests.internals import chat_format, parts_of_serve
from tests.peers.test_vllm_parsers import PARSERS
from tests.serving import ROOT
from tests.support import folder
from tokenlane import cli

pytestmark = pytest.mark.peers
QUICK = ("--skip-tokenizer-init", "--engine", "vllm")
# vLLM lists these with its front end, but they act on the engine.
FOR_THE_ENGINE = {
    "--data-parallel-supervisor-port",
    "--dp-supervisor-probe-failure-threshold",
    "--dp-supervisor-probe-interval-s",
    "--dp-supervisor-probe-timeout-s",
    "--enable-flash-late-interaction",
    "--lora-modules",
    "--mm-tensor-refs-config",
    "--tokens-only",
}


@pytest.fixture(scope="module")
def parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(current_platform, "device_type", "cpu")  # Its defaults need a device.
        return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def error_of(*flags):
    with mock.patch("tokenlane.server.supervisor.serve"):
        done = call("serve", "org/model", *QUICK, *flags)
    return done.stderr.decode() if done.returncode else ""


def test_each_flag_is_documented_refused_or_sent_to_the_engine(parser):
    ours = typer.main.get_command(cli.app).commands["serve"].params
    documented = {name for flag in ours for name in (*flag.opts, *flag.secondary_opts)}
    documented |= set(re.findall(r"`(--[\w-]+)`", (ROOT / "docs/server.md").read_text()))
    groups = parser._action_groups
    flags = [(group.title, each) for group in groups for each in group._group_actions]
    assert len(flags) > 300
    for title, flag in flags:
        names = flag.option_strings
        if not names or "--help" in names:
            continue
        value = [] if flag.nargs == 0 else [next(iter(flag.choices or ["2"]))]
        errors = [error_of(name, *value) for name in names]
        assert not any("No such option" in error for error in errors), names
        is_the_engines = "belongs to the engine" in errors[0]
        assert all(("belongs to the engine" in error) == is_the_engines for error in errors), names
        if title == "Frontend":
            assert is_the_engines == (names[0] in FOR_THE_ENGINE), names
        # The first choice may be one that asks for nothing, and so passes.
        is_refused = errors[0] or any(error_of(names[0], each) for each in flag.choices or ())
        assert is_refused or names[0] in documented, names


@pytest.mark.parametrize(
    "line",
    [
        "--max-model-len 25.6k --served-model-name a b --api-key j k",
        '--max_model_len=1M --allowed-origins ["http://a","http://b"]',
        "--override-generation-config.top_k 1k --override_generation_config.top_p=0.5",
        "--default-chat-template-kwargs.a.b_c true --default-chat-template-kwargs.d+ x,y",
    ],
)
def test_a_line_means_what_it_means_to_vllm(parser, line):
    theirs = parser.parse_args(["org/model", *line.split()])
    _, _, settings, http = parts_of_serve("org/model", *line.split(), *QUICK)
    assert settings.max_model_len == theirs.max_model_len
    assert list(settings.model_names) == (theirs.served_model_name or ["org/model"])
    assert list(http.api_keys) == (theirs.api_key or [])
    assert list(http.allowed_origins) == theirs.allowed_origins
    assert (settings.generation_config or {}) == theirs.override_generation_config
    assert settings.template_kwargs == theirs.default_chat_template_kwargs


def test_each_parser_name_is_taken_and_leaves_a_known_template_alone():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    template = folder("qwen3") / "tokenizer_config.json"
    own = chat_format(renderer_for(template)).reply_format
    for flag, names in [
        ("--tool-call-parser", ToolParserManager.list_registered()),
        ("--reasoning-parser", ReasoningParserManager.list_registered()),
    ]:
        assert len(names) > 40
        for name in names:
            assert chat_format(renderer_for(template, flag, name)).reply_format == own, name


@pytest.mark.parametrize("row", sorted(PARSERS.keys() - {"firefunction", "hunyuan_3_preview"}))
def test_a_name_gives_the_format_that_its_parser_reads(row):
    name, _ = PARSERS[row]
    assert chat_format(renderer_for(SILENT, "--tool-call-parser", name)).reply_format.name == row
