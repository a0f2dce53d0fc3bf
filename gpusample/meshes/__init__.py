"""Triangle meshes: validation, the bounding volume hierarchy and ray intersection."""
