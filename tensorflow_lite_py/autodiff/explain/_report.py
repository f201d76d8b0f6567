"""The result of `explain`, and how it prints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableReport:
    path: str
    rows_touched: int  # at most: duplicates are not known before run time
    rows: int
    sparse: bool
    small: bool = False  # left dense because that is cheaper
    source: str | None = None
    remedy: str | None = None
    slow_writes: bool = False  # the step is sparse, but XLA passes over the table to write a row


@dataclass(frozen=True, repr=False)
class Report:
    tables: tuple[TableReport, ...]
    copied: tuple[str, ...]  # arguments whose rows are written, but that are not donated
    kernels: str | None = None  # the form in which the row kernels run, and why
    lazy: bool = False  # the step is wrapped with `lazy=True`

    def __repr__(self) -> str:
        if not self.tables:
            return "The step looks up no rows of its arguments, so row_sparse changes nothing."
        cells = [("table", "rows touched", "cost")] + [
            (table.path, f"{table.rows_touched:,} of {table.rows:,}", _cost(table, self.lazy))
            for table in self.tables
        ]
        left, middle = (max(len(row[column]) for row in cells) for column in (0, 1))
        lines = [f"{path:<{left}}  {rows:<{middle}}  {cost}" for path, rows, cost in cells]
        for table in self.tables:
            if table.source:
                lines += ["", f"{table.path} is dense because of", f"  {table.source}"]
                lines += [f"  Remedy: {table.remedy}"]
        if self.copied:
            lines += ["", "Warning: not donated, so copied whole on every step:"]
            lines += [f"  {path}" for path in self.copied]
            lines += ["  Remedy: name these arguments in jax.jit's donate_argnums."]
        if any(table.slow_writes for table in self.tables):
            lines += ["", "Warning: this JAX cannot write bfloat16 rows in place on the CPU."]
            lines += ["  Remedy: use the native row kernels, JAX 0.12 or newer, or another dtype."]
        if self.kernels:
            lines += ["", f"Row kernels: {self.kernels}."]
        return "\n".join(lines)


def _cost(table: TableReport, lazy: bool) -> str:
    if table.slow_writes:
        return "sparse, but each write passes over the whole table"
    if table.sparse:
        is_all = lazy and table.rows_touched == table.rows
        return "lazy, though a batch has an id for every row" if is_all else "sparse"
    if lazy:
        return "dense, with the plain step's result"
    return "dense (so small that this is cheaper)" if table.small else "dense"
