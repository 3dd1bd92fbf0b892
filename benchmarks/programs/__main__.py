"""`python -m benchmarks.programs MODULE.FUNCTION '[ARGUMENTS]'` prints the result as JSON."""

import importlib
import json
import sys

if __name__ == "__main__":
    module, function = sys.argv[1].rsplit(".", 1)
    call = getattr(importlib.import_module(f"benchmarks.programs.{module}"), function)
    print(json.dumps(call(*json.loads(sys.argv[2]))))
