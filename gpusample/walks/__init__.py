"""Random walks and histograms: loops whose scores are summed exactly into tallies."""
