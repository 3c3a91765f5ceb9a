"""What every command shares: option groups, `--json`, errors and exit status."""

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from earmark.cli.parameters import build_parameters
from earmark.errors import EarmarkError, UsageError
from earmark.options import OptionGroup

Command = Callable[..., Any]

_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON object; rates are fractions.")]
_EXIT_STATUS_BY_VERDICT = {"evidence": 3, "could-not-check": 1}


def register_command(
    app: typer.Typer,
    *groups: type[OptionGroup],
    name: str | None = None,
    printers: Sequence[str] = (),
) -> Callable[[Command], None]:
    """Register a function that calls the API and returns its result, which is then printed.

    Args:
        app: The application or command group to add it to.
        groups: The option groups that it receives in its `**options`.
        name: The command's name, if not the function's.
        printers: The modules of `earmark.reports` that register its result's printer, unless the
            API function uses them itself. They are imported only to print.
    """

    def register(function: Command) -> None:
        def invoke(as_json: bool, **arguments: Any) -> None:
            try:
                result = function(**arguments)
            except (EarmarkError, OSError, MemoryError) as error:
                message = str(error) or "The machine ran out of memory."
                print(f"Error: {message}", file=sys.stderr)
                if as_json:
                    print(json.dumps({"error": message}))
                raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
            if as_json:
                print(json.dumps(result.model_dump(mode="json"), indent=1))
            else:
                from earmark.reports.terminal import print_result

                for module in printers:
                    import_module(f"earmark.reports.{module}")
                print_result(result)
            raise typer.Exit(_get_exit_status(result))

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            parameter.replace(kind=keyword)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        parameters += [parameter for group in groups for parameter in build_parameters(group)]
        parameters.append(inspect.Parameter("as_json", keyword, default=False, annotation=_JSON))
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name or function.__name__, help=inspect.getdoc(function))(invoke)

    return register


def _get_exit_status(result: object) -> int:
    if getattr(result, "failed", 0):  # some runs of a study
        return 1
    return _EXIT_STATUS_BY_VERDICT.get(getattr(result, "verdict", ""), 0)
