"""Images: files on a host, and the models that see and make them."""

from typing import Literal

from holon.messages import Attachment
from holon.records import Record


class ReadImage(Record):
    op: Literal["read_image"] = "read_image"
    path: str


class SaveBlob(Record):
    op: Literal["save_blob"] = "save_blob"
    blob: str
    path: str


class LookAt(Record):
    kind: Literal["look_at"] = "look_at"
    image: Attachment
    prompt: str


class Paint(Record):
    kind: Literal["paint"] = "paint"
    prompt: str


Actions = SaveBlob
Queries = ReadImage
Lookups = LookAt | Paint
