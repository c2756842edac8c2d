"""The root command group, whose help lists the commands by section."""

from collections.abc import Callable
from enum import StrEnum
from itertools import groupby
from typing import Any

import click

from daskgen.cli.outputs import Declaration, DeclaredCommand
from daskgen.errors import DaskgenError
from daskgen.version import __version__


class Section(StrEnum):
    """The section titles of --help, in display order."""

    STUDIES = "Whole studies"
    STORES = "Stores"
    QUALITY = "Quality and imputation"
    ANCESTRY = "Ancestry"
    RELATIVES = "Relatives"
    ASSOCIATION = "Association"
    TRAIT_MODELS = "Models of a trait"
    REDUCTION = "Reducing features"
    RELATIONSHIPS = "Relationships"
    PEDIGREE_CHECKS = "Checks against genotypes"
    LINKAGE = "Linkage and risk"
    SIMULATION = "Simulation"


class SectionedGroup(click.Group):
    """A click group that lists its commands by section, and prints errors without a traceback."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        self._listing: dict[str, tuple[Section, int]] = {}

    def declare_command(
        self,
        name: str,
        *,
        section: Section,
        summary: str,
        writes: Declaration,
        order: int = 0,
        **settings: Any,
    ) -> Callable[[Callable[..., Any]], DeclaredCommand]:
        """Return a decorator like `click.command` that adds the command to this group.

        `summary` fits on its line of --help if it has at most 50 characters. The command gets
        --overwrite unless `writes` is None.
        """
        decorator = click.command(
            name, DeclaredCommand, short_help=summary, writes=writes, **settings
        )
        return lambda function: self.register(decorator(function), section, order)

    def register[Command: click.Command](
        self, command: Command, section: Section, order: int = 0
    ) -> Command:
        """List `command` in `section`, by ascending `order` and then in order of definition."""
        self.add_command(command)
        self._listing[str(command.name)] = section, order
        return command

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        if not isinstance(cmd, DeclaredCommand | SectionedGroup):
            raise TypeError(f"{cmd.name} must be defined with declare_command.")
        super().add_command(cmd, name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        sections, listing = list(Section), self._listing
        return sorted(
            listing, key=lambda name: (sections.index(listing[name][0]), listing[name][1])
        )

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for section, names in groupby(self.list_commands(ctx), lambda name: self._listing[name][0]):
            with formatter.section(section):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].short_help or "") for name in names]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DaskgenError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Set a lower budget with --memory.") from None


@click.group(
    cls=SectionedGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="daskgen", message="%(prog)s %(version)s")
def main() -> None:
    """Statistical genetics on Dask: ingest genotypes once, then analyze the store."""
