"""What arithmetic on estimates propagates: their errors, correlations and bin edges."""
