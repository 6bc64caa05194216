"""Running a bulk job in this process, on SmolLM2."""

import asyncio
import json

from tests.support import load
from tokenlane import TokenizerPool
from tokenlane.datasets.job import BulkJob, Files
from tokenlane.datasets.rows import Recipe


def run_job(files, report=lambda done: None, pool=None, warnings=None, model="smollm2", **recipe):
    warn = (lambda warning: None) if warnings is None else warnings.append
    job = BulkJob(files, Recipe(**recipe), report, warn)
    return asyncio.run(job.run(TokenizerPool(load(model), **(pool or {"size": 0}))))


def encode(path, content, report=lambda done: None, **options):
    """Writes the content, unless it is None, and gives the rows that the file becomes."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    target = path.with_name("out")
    run_job(Files([path], target), report, **options)
    return read_lines(target.read_bytes())


def read_lines(data):
    return [json.loads(line) for line in data.splitlines()]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def row(ids, **more):
    return {**more, "count": len(ids), "tokens": ids}
