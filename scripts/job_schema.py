"""Writes docs/job.schema.json."""

import json
from pathlib import Path

from autotune.inputs.job_schema import job_schema

if __name__ == "__main__":
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | job_schema()
    (Path(__file__).parents[1] / "docs/job.schema.json").write_text(json.dumps(schema, indent=2) + "\n")
