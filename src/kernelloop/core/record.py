"""The base of all typed data."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Frozen, typed data that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")
