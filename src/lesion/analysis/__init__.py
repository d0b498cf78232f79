"""Arrays in, arrays out: families, nulls, intervals, verdicts. No torch and no files."""
