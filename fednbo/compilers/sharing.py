"""Deciding which points of a search may share a user's loss, which can read any of their fields.

The points train together under a stand-in for their method, which raises when the loss reads a
field in which they differ. A training that ends has therefore used the loss of each of them.
"""

from collections.abc import Sequence
from typing import Any

from fednbo.settings import Settings


class VaryingFieldError(BaseException):
    """A shared loss read `field_name`. Not an `Exception`, which that loss might catch."""

    def __init__(self, field_name: str) -> None:
        super().__init__(field_name)
        self.field_name = field_name


def merge_methods[S: Settings](methods: Sequence[S]) -> S:
    """Return a method with the fields that `methods`, which are of one class, have in common.

    Raises:
        VaryingFieldError: From the result, when another field is read. From here, if the class
            derives private state from its fields, since reads of that cannot be traced to them.
    """
    first, kind = methods[0], type(methods[0])
    values = {name: getattr(first, name) for name in kind.model_fields}
    varying = [
        name for name in values if any(getattr(m, name) != values[name] for m in methods[1:])
    ]
    if not varying:
        return first
    if kind.__pydantic_post_init__:
        raise VaryingFieldError(varying[0])

    def get_attribute(method: S, name: str) -> Any:
        # Hashing, dumping, copying and `vars` read every field, through `__dict__`.
        if name in varying or name == "__dict__":
            raise VaryingFieldError(name if name in varying else varying[0])
        return object.__getattribute__(method, name)

    namespace = {"__getattribute__": get_attribute, "__module__": kind.__module__}
    guarded: Any = type(kind.__name__, (kind,), namespace)
    merged: S = guarded.model_construct(**values)
    return merged
