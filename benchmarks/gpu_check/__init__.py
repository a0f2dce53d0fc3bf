"""Test and time gpusample on a GPU. `runner` starts each step in a child process."""
