"""The result of `explain`, and how it prints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableReport:
    """What a step costs for one of its tables.

    Attributes:
        path: where the table is among the step's arguments.
        rows_touched: an upper bound, because duplicate ids are not known before run time.
        rows: the table's row count. For a stack, that of all its tables.
        sparse: whether the step reads and writes only the touched rows.
        small: whether the table was left dense because that is cheaper.
        source: the op and the line of code that made the table dense, if any.
        remedy: what to change to make it sparse.
        slow_writes: the step is sparse, but XLA passes over the whole table to write a row. That
            happens to bfloat16 on the CPU before JAX 0.12, without the C++ kernels.
        lazy: whether its optimizer moves only the rows that its gradient reads, at whatever cost.
    """

    path: str
    rows_touched: int
    rows: int
    sparse: bool
    small: bool = False
    source: str | None = None
    remedy: str | None = None
    slow_writes: bool = False
    lazy: bool = False


@dataclass(frozen=True, repr=False)
class ExplainReport:
    """What `explain` returns. Printed, it is a table followed by any remedies.

    Attributes:
        tables: an entry for each argument whose rows the step looks up.
        copied: the paths of arguments that are copied whole before their rows are written.
        kernels: whether the row kernels run as C++ or in XLA, and why.
        lazy: whether the step is wrapped with `lazy=True`.
        unwrapped: the step does not use this library yet, so `tables` says what it would cost
            once it is wrapped in `row_sparse`.
        reread: those of `copied` whose old values the step still needs. The rest are not donated.
    """

    tables: tuple[TableReport, ...]
    copied: tuple[str, ...]
    kernels: str | None = None
    lazy: bool = False
    unwrapped: bool = False
    reread: tuple[str, ...] = ()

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
        if self.unwrapped:
            lines += ["", "Warning: these costs hold once the step is wrapped, and it is not."]
            lines += ["  Remedy: use tfl.row_sparse(step) in its place."]
        if kept := [path for path in self.copied if path not in self.reread]:
            lines += ["", "Warning: not donated, so copied whole on every step:"]
            lines += [f"  {path}" for path in kept]
            lines += ["  Remedy: name these arguments in jax.jit's donate_argnums."]
        if self.reread:
            lines += ["", "Warning: needed both before and after the update, so copied whole:"]
            lines += [f"  {path}" for path in self.reread]
            lines += ["  Remedy: compute averages and copies from the new value."]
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
        return "sparse"
    if table.lazy:
        return f"lazy, but {'so small that it is dense' if table.small else 'works on every row'}"
    if lazy:
        return "dense, with the plain step's result"
    return "dense (so small that this is cheaper)" if table.small else "dense"
