"""What a back end is asked to compute, described for any back end."""
