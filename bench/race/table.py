"""Lays out the race's Markdown table, as docs/race.md has it."""

from surefoot.bench.race.results import ComparisonResult
from surefoot.bench.race.servers import SUREFOOT_BF16

_FORMATS = {
    "decode": "{:.1f} tok/s",
    "with prefill": "{:.1f} tok/s",
    "time to first token": "{:.2f} s",
    "correct answers": "{:.0f}",
}
_FIRST_COLUMNS = ["Model", "Workload", "Measure", "llama.cpp", "Surefoot", "Ratio"]
_BOUND_COLUMNS = ["Bound", "Surefoot's share of the bound"]
_BF16_COLUMN = "With `avx512bf16`"
_SETTING_COLUMN = "llama.cpp's best setting"


def table_header(is_quantized: bool) -> list[str]:
    if is_quantized:
        return [*_FIRST_COLUMNS, *_BOUND_COLUMNS, _SETTING_COLUMN]
    return [*_FIRST_COLUMNS, _BF16_COLUMN, *_BOUND_COLUMNS]


def table_row(result: ComparisonResult, header: list[str]) -> list[str]:
    """A count of answers has neither a ratio nor a bound, so those cells are empty."""
    format_figure = _FORMATS[result.metric].format
    _, _, flags = result.best_llama_cpp.partition(" ")
    cells = {
        "Model": result.label.model,
        "Workload": result.label.workload,
        "Measure": result.label.measure + (f" ({result.failed} failed)" if result.failed else ""),
        "llama.cpp": format_figure(result.figures[result.best_llama_cpp]),
        "Surefoot": format_figure(result.figures[result.best_surefoot]),
        _SETTING_COLUMN: f"`{flags}`" if flags else "The defaults",
    }
    if result.is_timed:
        cells["Ratio"] = f"{result.speedup(result.best_surefoot):.2f}"
    if SUREFOOT_BF16 in result.figures:
        count = format_figure(result.figures[SUREFOOT_BF16])
        cells[_BF16_COLUMN] = f"{result.speedup(SUREFOOT_BF16):.2f}" if result.is_timed else count
    if result.bound:
        share = f"{result.share_of_bound(result.best_surefoot):.0%}"
        cells.update(zip(_BOUND_COLUMNS, (format_figure(result.bound), share), strict=True))
    return [cells.get(title, "") for title in header]
