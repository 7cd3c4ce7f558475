"""The base class of response models that have defaults."""

from pydantic import BaseModel, ConfigDict


class OutputModel(BaseModel):
    """Serialization includes the fields that have defaults, so the OpenAPI document marks them as required."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)
