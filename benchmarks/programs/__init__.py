"""What the suites measure. `harness.processes.measure` calls one function in a new process."""
