"""Typer parameters, derived from the declarations in `earmark.options`."""

from functools import cache
from inspect import Parameter
from types import GenericAlias, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from earmark.options import Declaration, OptionGroup, collect_options


@cache
def build_parameters(group: type[OptionGroup]) -> list[Parameter]:
    """Return a keyword parameter, annotated for Typer, for each option of `group`."""
    return [_build_parameter(*item) for item in collect_options(group).items()]


def _build_parameter(name: str, declaration: Declaration) -> Parameter:
    option, default = declaration.option, declaration.default
    cli_type = str if option.comma_separated else _get_cli_type(declaration.annotation)
    if not (option.show_default or cli_type is bool):
        cli_type, default = cli_type | None, None
    minimum, maximum = option.cli_range or (None, None)
    typer_option = typer.Option(
        f"--{name.replace('_', '-')}",  # an explicit name gives a flag no `--no-` form
        help=option.help,
        metavar=option.metavar,
        rich_help_panel=declaration.help_panel,
        min=minimum,
        max=maximum,
    )
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=[*default] if isinstance(default, tuple) else default,
        annotation=Annotated[cli_type, typer_option],
    )


def _get_cli_type(annotation: Any) -> Any:
    """Return the type that Typer parses. Choices stay text, because the spec validates them."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return GenericAlias(list, _get_cli_type(arguments[0]))
    if origin in (Annotated, Union, UnionType):
        return _get_cli_type(arguments[0])
    return str if origin is Literal or annotation is Any else annotation
