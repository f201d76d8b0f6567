"""The row-sparsity pass, and `grad`, `row_sparse` and `explain` on top of it."""
