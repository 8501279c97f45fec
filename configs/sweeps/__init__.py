"""The shipped sweeps. Each names a CONFIG and its VARIANTS, of which the first is the baseline."""
