"""A Griffe extension that gives the reference the descriptions of fields and of shared options."""

import ast
import inspect
import re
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


class SharedOptions(griffe.Extension):
    """Spell out `**options: Unpack[...]`, as the function itself does when it is imported."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        own = [each for each in func.parameters if not str(each.annotation).startswith("Unpack[")]
        if len(own) == len(func.parameters):
            return
        function = griffe.dynamic_import(func.path)
        for each in list(inspect.signature(function).parameters.values())[len(own) :]:
            kind = re.sub(r"(\w+\.)+", "", inspect.formatannotation(each.annotation))
            own.append(
                griffe.Parameter(
                    each.name,
                    annotation=kind,
                    kind=griffe.ParameterKind.keyword_only,
                    default=repr(each.default),
                )
            )
        func.parameters = griffe.Parameters(*own)
        func.docstring.value = inspect.getdoc(function)
