"""Checks the installed transformers against the range that the tests have run on."""

import warnings

# Keep these in step with the extra in pyproject.toml.
OLDEST, NEWEST = (5, 17), (5, 27)
_RANGE = "transformers {}.{} to {}.{}".format(*OLDEST, *NEWEST)
_REMEDY = 'pip install "torch_fi_ops[transformers]"'

try:
    import transformers
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ImportError(f"torch_fi_ops.transformers needs {_RANGE}: {_REMEDY}") from error

_found = transformers.__version__
_release = tuple(map(int, _found.split(".")[:2]))
if _release < OLDEST or _release[0] > NEWEST[0]:
    raise ImportError(f"torch_fi_ops.transformers needs {_RANGE}, but found {_found}: {_REMEDY}")
if _release > NEWEST:
    warnings.warn(f"torch_fi_ops.transformers is tested with {_RANGE}, but found {_found}", stacklevel=2)
