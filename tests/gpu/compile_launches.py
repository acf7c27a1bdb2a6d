"""Compile recorded launches to PTX for sm_90 with no GPU, and print what each kernel loads and adds."""

import gc
import importlib
import inspect
import json
import pickle
import re
import sys
import types

import numba
from numba.cuda import dispatcher

from fastopt.backends.cuda import device, runtime
from fastopt.losses import LOSSES

# A kernel that calls a device function asks the driver what it is compiling for.
dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
# Between them these reach every formula of a loss. The other kernels compile for one loss.
FOR_EACH_LOSS = "derivatives", "curvatures", "gaps"
ANY_LOSS = re.compile(rf"\b({'|'.join(loss.__name__ for loss in LOSSES.values())})\([^()]*\)")


def kernel_named(module, name, least):
    found = getattr(importlib.import_module(module), name)
    if least is not None:
        return device._elementwise(inspect.unwrap(found), least)
    return device._over_rows(found.py_func) if hasattr(found, "py_func") else found


gc.disable()  # collecting the compiler's objects takes a tenth of its time
compiled = {}
with open(sys.argv[1], "rb") as file:
    launches = set(pickle.load(file))
for module, name, least, args in map(pickle.loads, sorted(launches)):
    signature = tuple(map(numba.typeof, args))
    key = f"{name}{signature}" if name in FOR_EACH_LOSS else ANY_LOSS.sub("Loss", f"{name}{signature}")
    if key not in compiled:
        kernel = kernel_named(module, name, least)
        runtime.teach_formulas()
        ptx, _ = runtime.cuda.compile_ptx(kernel, signature, cc=(9, 0))
        compiled[key] = sorted(set(re.findall(r"sm_90|shfl|ld\.global\.f\d+|(?:atom|red)\.[\w.]*add\.f\d+", ptx)))
print(json.dumps(compiled))
