"""Diffuse bounces in closed meshes."""
