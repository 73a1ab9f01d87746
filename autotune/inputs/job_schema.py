"""The JSON Schema of a job file, for editors and for the service's OpenAPI docs."""

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from autotune.inputs.job import Job, job_keys
from autotune.spec.data import Config


class _AsWritten(GenerateJsonSchema):
    """Describes the values that a user writes, and so leaves out null, defaults and made-up titles."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def job_schema() -> Config:
    """Makes the schema from the fields of `Job`."""
    shapes = Job.model_json_schema(schema_generator=_AsWritten)["properties"]
    keys = job_keys()
    properties = {}
    for name, shape in shapes.items():
        description = f"{keys[name].description} {keys[name].in_a_file}".strip()
        properties[name] = shape | {"description": description}
    return {
        "title": "deepspeed-autotune job",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
    }
