"""Row-sparse values: `IndexedSlices`, merging duplicates, lookups and bags."""
