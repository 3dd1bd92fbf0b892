"""Times a stretch of work, or the steady state of a training run."""

import time

from benchmarks.harness.processes import peak_megabytes, seconds_since_start


class Clock:
    """Wall and CPU seconds from `start` to `stop`, or of a `with` block."""

    def __init__(self):
        self._seconds = self._cpu_seconds = 0.0
        self._is_running = False

    def start(self):
        self._seconds = self._cpu_seconds = 0.0
        self._switch(True)

    def stop(self):
        self._switch(False)

    def __enter__(self):
        self.start()

    def __exit__(self, *error):
        self.stop()

    def _switch(self, is_running):
        sign = self._is_running - is_running
        self._seconds += sign * time.perf_counter()
        self._cpu_seconds += sign * time.process_time()
        self._is_running = is_running

    def pausing(self, function):
        """`function`, during which the clock stands still."""

        def paused(*arguments, **options):
            was_running = self._is_running
            self._switch(False)
            try:
                return function(*arguments, **options)
            finally:
                self._switch(was_running)

        return paused

    def results(self):
        return {"seconds": self._seconds, "cpu_seconds": self._cpu_seconds}


class TimeIsUp(Exception):
    """Ends the run, whose own budget is out of reach."""


class Stopwatch:
    """Lets `warm_up` updates pass, and then times at least `seconds`.

    Attributes:
        period: The stretch goes on to a whole multiple of this many updates, so that work which
            comes once a period has its usual share. It stops at twice `seconds` regardless: in so
            slow a run, a few milliseconds a period are less than a thousandth of the time.
        parts: Running totals of seconds, kept by the caller, to be read along with the clock.
        settle: Waits for work that a device has queued.
        at_first_update: Called once with the trainer or the model, before the clock starts.
    """

    def __init__(self, warm_up, seconds):
        self.period = 1
        self.parts = {}
        self.settle = lambda: None
        self.at_first_update = lambda learner: None
        self._warm_up, self._seconds = warm_up, seconds
        self._start_up = self._first = self._last = None

    def restart(self):
        """Discard what has been timed so far."""
        self._first = None

    def note(self, learner, env_steps, updates):
        """Call this between iterations. It raises `TimeIsUp` at the end of the stretch."""
        if self._start_up is None and updates:
            self.settle()
            self._start_up = seconds_since_start()
            self.at_first_update(learner)
        if self._first is None:
            if updates >= self._warm_up:
                self._first = self._reading(env_steps, updates)
            return
        is_whole = (updates - self._first["updates"]) % self.period == 0
        if time.perf_counter() - self._first["seconds"] >= self._seconds * (1 if is_whole else 2):
            self._last = self._reading(env_steps, updates)
            raise TimeIsUp

    def _reading(self, env_steps, updates):
        self.settle()
        clocks = {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}
        return {"env_steps": env_steps, "updates": updates} | clocks | self.parts

    def timed(self):
        """How far each counter, clock and part moved in the timed stretch."""
        return {name: self._last[name] - value for name, value in self._first.items()}

    def results(self):
        timed = self.timed()
        return {
            "steps_per_second": timed["env_steps"] / timed["seconds"],
            "updates_per_step": timed["updates"] / timed["env_steps"],
            "cores_used": timed["cpu_seconds"] / timed["seconds"],
            "timed_seconds": timed["seconds"],
            "start_up_seconds": self._start_up,
            "peak_megabytes": peak_megabytes(),
        }
