"""The work of one iteration: acting, collecting, replaying and updating."""
