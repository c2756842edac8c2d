"""Run each tool of a benchmark row, and format the results as table cells."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.measure import Cost, format_cost_cells, measure_command, summarize_costs
from benchmarks.rows import Row, ToolCommand
from benchmarks.tools import Tool
from benchmarks.workloads import Workload

_TIME_BUDGET_SECONDS = 30
COLUMNS = ["Row", "Workload", "Program", "Seconds", "Peak GB", "Ratio", "Answers"]


@dataclass
class Runner:
    tools: dict[str, Tool]
    workload: Callable[[str, int], Workload]  # from a name and a divisor
    scratch: Path
    threads: int
    repeats: int
    skip_peers: bool
    failed: bool = False

    def iter_lines(self, row: Row) -> Iterator[list[str]]:
        """The cells from "Program" on: a line for daskgen, then one for each peer."""
        data = self.workload(row.workload, 1)
        # This run compiles the kernels, so only its answer is kept.
        _, daskgen_result = self._run_command(row.daskgen, data, 1, should_read=not self.skip_peers)
        daskgen_cost, _ = self._run_command(row.daskgen, data, self.repeats, should_read=False)
        rate = data.cohort.n_samples * data.cohort.n_variants / daskgen_cost.seconds
        yield [
            "daskgen",
            *format_cost_cells(daskgen_cost, "GB"),
            "",
            f"{rate:.2e} calls per second" * row.shows_rate,
        ]
        for peer in [] if self.skip_peers else row.peers:
            program = f"{peer.tool} `{peer.mode}`" if peer.mode else peer.tool
            if peer.divisor > 1:
                program += f", from 1/{peer.divisor} of the variants"
            if peer.tool not in self.tools:
                yield [program, "", "", "", "not installed"]
                continue
            try:
                yield [program, *self._benchmark_peer(row, peer, daskgen_cost, daskgen_result)]
            except subprocess.CalledProcessError as error:
                self.failed = True
                print(error, error.output or "", sep="\n", file=sys.stderr)
                yield [program, "", "", "", "**failed**"]

    def _benchmark_peer(
        self, row: Row, peer: ToolCommand, daskgen_cost: Cost, daskgen_result: Any
    ) -> list[str]:
        data = self.workload(row.workload, peer.divisor)
        if peer.divisor > 1:
            _, daskgen_result = self._run_command(row.daskgen, data, 1)
        cost, result = self._run_command(peer, data, self.repeats)
        cost = cost._replace(seconds=cost.seconds * peer.divisor)
        acceptable, description = row.compare(daskgen_result, result)
        self.failed |= not acceptable
        verdict = description if acceptable else f"**differ:** {description}"
        return [
            *format_cost_cells(cost, "GB"),
            f"{cost.seconds / daskgen_cost.seconds:.1f}x",
            verdict,
        ]

    def _run_command(
        self, tool_command: ToolCommand, data: Workload, repeats: int, should_read: bool = True
    ) -> tuple[Cost, Any]:
        """The median time, the highest peak of memory, and the answer."""
        costs: list[Cost] = []
        result = None
        for repeat in range(repeats):
            with TemporaryDirectory(dir=self.scratch) as directory:
                out = Path(directory, "out")
                arguments = [
                    argument.format(data=data, out=out, threads=self.threads)
                    for argument in tool_command.arguments.split()
                ]
                costs.append(measure_command(self.tools[tool_command.tool].command + arguments))
                if should_read and repeat == 0:
                    result = tool_command.read_result(out)
            if sum(cost.seconds for cost in costs) > _TIME_BUDGET_SECONDS:
                break
        return summarize_costs(costs), result
