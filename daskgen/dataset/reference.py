"""Validate the species and genome build of a Dataset."""

from daskgen.errors import check_choice

_BUILD_ALIASES = {
    **dict.fromkeys(["grch37", "hg19", "b37", "hs37d5", "37"], "GRCh37"),
    **dict.fromkeys(["grch38", "hg38", "b38", "38"], "GRCh38"),
}


def make_reference_attrs(species: str | None, build: str | None) -> dict[str, str]:
    """Return the validated attributes `species` and `build`, omitting any that is None."""
    attrs = {}
    if species is not None:
        from daskgen.dataset.contigs import SPECIES  # imports xarray, which ingest avoids

        check_choice("species", species, SPECIES)
        attrs["species"] = species
    if build is not None:
        attrs["build"] = _BUILD_ALIASES.get(str(build).lower(), build)
        check_choice("build", attrs["build"], ("GRCh37", "GRCh38"))
    return attrs
