import collections
import contextlib
import io
import sys
import tempfile

from conformance import CASES, check

outcomes = collections.Counter()
for name in sys.argv[1:] or CASES:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        outcome, reason = check(CASES[name], folder)
    outcomes[outcome] += 1
    print(f"{name}: {outcome}{reason and f' ({reason})'}", flush=True)
print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
