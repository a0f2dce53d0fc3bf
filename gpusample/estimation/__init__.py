"""Monte Carlo integration. `call.run_integral` is the entry point."""
