"""Simulation of haplotypes as mosaics of founders, 64 at a time.

A row holds one variant: bit `2 * sample + h` is set where that haplotype is ALT. Every random
number is a hash of a key and a counter, so no draw depends on how the work is partitioned.
"""

from typing import NamedTuple

import numpy as np

from daskgen.batching import ceil_div
from daskgen.kernels.jit import allocating_kernel, inline
from daskgen.typing import Array

N_FOUNDERS = 64
SAMPLING_TABLE_SIZE = 1024
RARE_FREQUENCY = 0.02  # rarer alleles are assigned at random; others descend from founders
ORIGIN_FRACTION = 0.9  # of a rare allele's copies, in its population of origin
MEIOSIS_SEGMENTS = 3  # segments of a contig that a child inherits independently

_ONE = np.uint64(1)
_FIRST_HAPLOTYPES = np.uint64(0x5555555555555555)
_DRIFT, _COPYING, _CROSSOVER, _ALLELE, _CARRIERS, _MEIOSIS, _MISSING, _LABELS = range(8)


class ContigModel(NamedTuple):
    """The parameters from which one contig's genotypes are drawn."""

    key: np.uint64
    n_variants: int
    segment_length: int  # variants between hotspots, where every haplotype redraws its founder
    is_sequenced: bool  # phased and mostly rare, or else unphased and common
    drift: Array  # each population's Fst
    cumulative_ancestry: Array  # (samples, populations)
    nonchild_samples: Array  # the samples without parents in the cohort, sorted by population
    population_bounds: Array  # each population's start in `nonchild_samples`, then its length
    families: Array  # family f is samples 4f to 4f + 3: two parents, then their two children


class MosaicState(NamedTuple):
    """The founder that each haplotype copies at one position of a contig."""

    sampling_table: Array  # (populations, slots): founders, repeated by their frequency
    founder: Array  # of each haplotype
    founder_masks: Array  # (founders, words): the haplotypes that copy each founder, as a row
    founder_counts: Array
    meioses: Array  # per family, four bits: the parental haplotype behind each of the children's


def allocate_mosaic(model: ContigModel) -> MosaicState:
    """Allocate the working memory for `fill_haplotypes`."""
    n_samples, n_populations = model.cumulative_ancestry.shape
    return MosaicState(
        sampling_table=np.zeros((n_populations, SAMPLING_TABLE_SIZE), np.uint8),
        founder=np.zeros(2 * n_samples, np.uint8),
        founder_masks=np.zeros((N_FOUNDERS, ceil_div(n_samples, 32)), np.uint64),
        founder_counts=np.zeros(N_FOUNDERS, np.int64),
        meioses=np.zeros(len(model.families), np.uint8),
    )


@inline
def _hash_counter(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of the SplitMix64 generator seeded with `key`."""
    word = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inline
def _derive_key(key: np.uint64, purpose: int, index: int) -> np.uint64:
    return _hash_counter(_hash_counter(key, purpose), index)


@inline
def _draw_uniform(key: np.uint64, counter: int) -> float:
    return float(np.int64(_hash_counter(key, counter) >> np.uint64(11))) * 2.0**-53


@inline
def _draw_integer(limit: int, key: np.uint64, counter: int) -> int:
    return int(_draw_uniform(key, counter) * limit)


@inline
def _get_bit_mask(haplotype: int) -> np.uint64:
    return _ONE << np.uint64(haplotype & 63)


@inline
def _draw_founder(ancestry: Array, sampling_table: Array, haplotype: int, word: np.uint64) -> int:
    """Draw a population from the sample's cumulative ancestry, then one of its founders."""
    quantile = np.int64(word >> np.uint64(40)) * 2.0**-24
    population = 0
    for boundary in range(ancestry.shape[1] - 1):
        population += ancestry[haplotype >> 1, boundary] <= quantile
    return sampling_table[population, word & np.uint64(SAMPLING_TABLE_SIZE - 1)]


@allocating_kernel
def _fill_sampling_table(slots: Array, drift: float, key: np.uint64) -> None:
    """Draw founder frequencies that give allele frequencies an Fst of about `drift`."""
    cumulative = np.empty(N_FOUNDERS)
    total = 0.0
    for founder in range(N_FOUNDERS):
        total += _draw_uniform(key, founder) ** (2 * N_FOUNDERS * drift)
        cumulative[founder] = total
    slot = 0
    for founder in range(N_FOUNDERS):
        while slot + 0.5 < cumulative[founder] / total * SAMPLING_TABLE_SIZE:
            slots[slot] = founder
            slot += 1


@allocating_kernel
def _start_segment(model: ContigModel, mosaic: MosaicState, variant: int) -> None:
    sampling_table, founders, founder_masks, founder_counts, meioses = mosaic
    ancestry = model.cumulative_ancestry
    key = _derive_key(model.key, _DRIFT, variant)
    for population in range(len(sampling_table)):
        _fill_sampling_table(
            sampling_table[population], model.drift[population], _hash_counter(key, population)
        )
    founder_masks.fill(0)
    founder_counts.fill(0)
    key = _derive_key(model.key, _COPYING, variant)
    for haplotype in range(len(founders)):
        founder = _draw_founder(ancestry, sampling_table, haplotype, _hash_counter(key, haplotype))
        founders[haplotype] = founder
        founder_masks[founder, haplotype >> 6] |= _get_bit_mask(haplotype)
        founder_counts[founder] += 1
    key = _derive_key(model.key, _MEIOSIS, variant * MEIOSIS_SEGMENTS // model.n_variants)
    for family in range(len(meioses)):
        meioses[family] = _draw_integer(16, key, family)


@inline
def _recombine_haplotypes(model: ContigModel, mosaic: MosaicState, key: np.uint64) -> None:
    """Switch haplotypes to another founder: each once per segment, on average."""
    sampling_table, founders, founder_masks, founder_counts, _ = mosaic
    ancestry = model.cumulative_ancestry
    for event in range(int(len(founders) / model.segment_length + _draw_uniform(key, 0))):
        haplotype = _draw_integer(len(founders), key, 2 * event + 1)
        old_founder = founders[haplotype]
        new_founder = _draw_founder(
            ancestry, sampling_table, haplotype, _hash_counter(key, 2 * event + 2)
        )
        founders[haplotype] = new_founder
        founder_masks[old_founder, haplotype >> 6] ^= _get_bit_mask(haplotype)
        founder_masks[new_founder, haplotype >> 6] ^= _get_bit_mask(haplotype)
        founder_counts[old_founder] -= 1
        founder_counts[new_founder] += 1


@inline
def _compute_target_mac(quantile: float, n_haplotypes: int, is_sequenced: bool) -> float:
    """Return the target minor allele count at `quantile` of the frequency spectrum."""
    rare_limit = RARE_FREQUENCY * n_haplotypes
    if not is_sequenced:
        return rare_limit + quantile * (n_haplotypes / 2 - rare_limit)
    if quantile < 0.5:
        return 1.0
    if quantile < 0.87:
        return 2 * max(rare_limit / 2, 1.0) ** (((quantile - 0.5) / 0.37) ** 2)
    return rare_limit * (0.5 / RARE_FREQUENCY) ** ((quantile - 0.87) / 0.13)


@inline
def _assign_rare_allele(
    row: Array, count: int, nonchild_samples: Array, bounds: Array, key: np.uint64
) -> None:
    """Assign a rare allele to `count` haplotypes, most of them in one population."""
    first_carrier = _draw_integer(len(nonchild_samples), key, 0)
    origin = 0
    while bounds[origin + 1] <= first_carrier:
        origin += 1
    counter = 1
    while count:
        is_in_origin = _draw_uniform(key, counter) < ORIGIN_FRACTION
        start, stop = (
            (bounds[origin], bounds[origin + 1]) if is_in_origin else (0, len(nonchild_samples))
        )
        choice = 2 * start + _draw_integer(2 * (stop - start), key, counter + 1)
        haplotype = 2 * nonchild_samples[choice >> 1] + (choice & 1)
        count -= (row[haplotype >> 6] & _get_bit_mask(haplotype)) == 0
        row[haplotype >> 6] |= _get_bit_mask(haplotype)
        counter += 2


@inline
def _assign_common_allele(
    row: Array, target_count: float, min_count: float, mosaic: MosaicState, founder: int
) -> None:
    """Assign a common allele to consecutive founders. Variants whose founders overlap are in LD."""
    founder_masks, founder_counts = mosaic.founder_masks, mosaic.founder_counts
    count = 0
    while count < min_count or count + founder_counts[founder] / 2 < target_count:
        for word in range(len(row)):
            row[word] |= founder_masks[founder, word]
        count += founder_counts[founder]
        founder = (founder + 1) % N_FOUNDERS


@inline
def _transmit_alleles(row_bytes: Array, families: Array, meioses: Array) -> None:
    """Replace the children's alleles by their parents'. A family is one byte."""
    for family in range(len(families)):
        parents = row_bytes[families[family]] & 15
        alleles = parents
        for gamete in range(4):
            source = 2 * (gamete & 1) + (meioses[family] >> gamete & 1)
            alleles |= (parents >> source & 1) << (4 + gamete)
        row_bytes[families[family]] = alleles


@inline
def _swap_alleles(row: Array, n_haplotypes: int) -> None:
    for word in range(len(row)):
        row[word] = ~row[word]
    if n_haplotypes & 63:
        row[-1] &= _get_bit_mask(n_haplotypes) - _ONE


@inline
def _remove_phase(row: Array) -> None:
    """Write every heterozygote as 0/1."""
    for word in range(len(row)):
        first, second = row[word] & _FIRST_HAPLOTYPES, row[word] >> _ONE & _FIRST_HAPLOTYPES
        row[word] = (first & second) | (first | second) << _ONE


@allocating_kernel
def fill_haplotypes(haplotypes: Array, start: int, model: ContigModel, mosaic: MosaicState) -> None:
    """Fill zeroed rows with the variants from `start` on.

    `start` begins a segment, or is where the last call with this mosaic stopped.
    """
    n_haplotypes = len(mosaic.founder)
    rare_limit = RARE_FREQUENCY * n_haplotypes
    haplotype_bytes = haplotypes.view(np.uint8)
    for index in range(len(haplotypes)):
        row, variant = haplotypes[index], start + index
        if variant % model.segment_length == 0:
            _start_segment(model, mosaic, variant)
        _recombine_haplotypes(model, mosaic, _derive_key(model.key, _CROSSOVER, variant))
        key = _derive_key(model.key, _ALLELE, variant)
        count = _compute_target_mac(_draw_uniform(key, 0), n_haplotypes, model.is_sequenced)
        if model.is_sequenced and count <= max(rare_limit, 2.0):
            carrier_key = _derive_key(model.key, _CARRIERS, variant)
            n_carriers = min(int(count), len(model.nonchild_samples))
            _assign_rare_allele(
                row, n_carriers, model.nonchild_samples, model.population_bounds, carrier_key
            )
        else:
            _assign_common_allele(row, count, rare_limit, mosaic, _draw_integer(N_FOUNDERS, key, 1))
        _transmit_alleles(haplotype_bytes[index], model.families, mosaic.meioses)
        # the reference genome is one more haplotype
        if _draw_uniform(key, 2) < count / n_haplotypes:
            _swap_alleles(row, n_haplotypes)
        if not model.is_sequenced:
            _remove_phase(row)


@allocating_kernel
def drop_calls(
    haplotypes: Array, start: int, model: ContigModel, rate: float
) -> tuple[Array, Array]:
    """Clear calls at random, and return their rows and samples in row-major order."""
    n_samples = len(model.cumulative_ancestry)
    mean_gap = -1 / np.log1p(-rate)
    rows, samples = [], []
    for row in range(len(haplotypes) if rate > 0 else 0):
        key = _derive_key(model.key, _MISSING, start + row)
        sample = -1
        while True:
            gap = -np.log(1 - _draw_uniform(key, sample + 1)) * mean_gap
            if sample + 1 + gap >= n_samples:
                break
            sample += 1 + int(gap)
            haplotypes[row, sample >> 5] &= ~(
                _get_bit_mask(2 * sample) | _get_bit_mask(2 * sample + 1)
            )
            rows.append(row)
            samples.append(sample)
    return np.array(rows), np.array(samples)


@allocating_kernel
def draw_sites(key: np.uint64, start: int, stop: int, spacing: int) -> tuple[Array, Array, Array]:
    """Draw increasing positions, and two different bases as ASCII. Two in three are transitions."""
    bases = (65, 67, 71, 84)  # ACGT: a transition is two steps on
    steps = (1, 2, 2, 2, 2, 3)
    position = np.empty(stop - start, np.int32)
    ref, alt = np.empty(stop - start, np.uint8), np.empty(stop - start, np.uint8)
    for row in range(stop - start):
        site = _derive_key(key, _LABELS, start + row)
        position[row] = (start + row) * spacing + 1 + _draw_integer(spacing, site, 0)
        base = _draw_integer(4, site, 1)
        ref[row], alt[row] = bases[base], bases[(base + steps[_draw_integer(6, site, 2)]) % 4]
    return position, ref, alt


@allocating_kernel
def format_variant_ids(first_number: int, count: int, width: int) -> Array:
    """Format `v1`, `v2` and so on from `first_number`, as rows of ASCII padded with zero bytes."""
    ids = np.zeros((count, width), np.uint8)
    for row in range(count):
        number, n_digits = first_number + row, 1
        while number >= 10**n_digits:
            n_digits += 1
        ids[row, 0] = ord("v")
        for position in range(n_digits, 0, -1):
            ids[row, position] = ord("0") + number % 10
            number //= 10
    return ids
