"""A Griffe extension that gives the reference the descriptions of fields."""

import ast
from typing import Any

import griffe


class FieldDocstrings(griffe.Extension):
    """Describe a field by the text given to `shown`, or by the comment on its line."""

    def on_attribute_instance(self, *, node: Any, attr: griffe.Attribute, **_: Any) -> None:
        if attr.docstring or not attr.parent.is_class:
            return
        match getattr(node, "value", None):
            case ast.Call(func=ast.Name(id="shown"), args=[_, ast.Constant(value=text)]):
                attr.value = None
            case _:
                text = attr.lines[-1].partition("  # ")[2]
        if text:
            attr.docstring = griffe.Docstring(text, parent=attr)
