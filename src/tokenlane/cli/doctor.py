"""`doctor`."""

import os

from rich.console import Console
from rich.text import Text
from typer import Exit

from tokenlane.cli import pool_flags
from tokenlane.cli.display import print_json
from tokenlane.cli.options import AsJson, Model, Revision
from tokenlane.pool.pool import DEFAULT_START_TIMEOUT

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def doctor(
    model: Model,
    *,
    revision: Revision = None,
    as_json: AsJson = False,
    pool_type: pool_flags.PoolType = None,
    pool_size: pool_flags.PoolSize = 1,
    extra_config: pool_flags.ExtraConfig = None,
    ray_address: pool_flags.RayAddress = None,
    start_timeout: pool_flags.StartTimeout = DEFAULT_START_TIMEOUT,
) -> None:
    """Check versions, chat, the backend, transformers' ids and the pools, and suggest fixes."""
    from tokenlane.diagnosis.doctor import examine

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    chosen = pool_flags.pool_options(pool_type, pool_size, extra_config, ray_address)
    chosen["start_timeout"] = start_timeout
    pools = [chosen]
    if pool_type is None and chosen["kind"] == "thread":
        pools.append({**chosen, "kind": "process"})
    findings = []
    console = Console(soft_wrap=True)
    for finding in examine(model, revision, pools):
        findings.append(finding)
        if not as_json:
            level = (f"{finding.level:<9}", _COLOURS[finding.level])
            fix = f"\n{'':<23}Fix: {finding.fix}" if finding.fix else ""
            console.print(Text.assemble(level, f"{finding.topic:<14}{finding.text}{fix}"))
    if as_json:
        print_json([finding.to_dict() for finding in findings])
    raise Exit(int(any(finding.level == "problem" for finding in findings)))
