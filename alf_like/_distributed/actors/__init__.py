"""Collection in other processes, while the learner trains.

`rollouts` is the learner's side. It talks, in the terms of `messages`, to one child process.
That is either `local_main`, which runs an actor itself, or `ray_main`, which is the driver of
several on Ray. `worker` is what an actor does.
"""
