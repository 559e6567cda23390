"""One call of any op: its arguments in guarded buffers, the ways to make it, and its check."""

import random
from functools import cache

import torch
from accuracy import RoundedProducts, difference, fp8_inaccuracy, inaccuracy
from buffers import Buffer, poisoned

import torch_fi_ops as fi
from torch_fi_ops import reference


@cache
def shared_workspace(device):
    """Most tests share a workspace, as the layers of a model do."""
    return fi.Workspace(device)


def as_tuple(returned):
    return () if returned is None else tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def describe(arguments):
    def show(value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if value.dim() == 1 and not value.is_floating_point() and len(value) <= 12:
            return f"{text}={value.tolist()}"
        return text if value.is_contiguous() else f"{text}/{value.stride()}"

    return ", ".join(f"{name}={show(value)}".replace(" ", "") for name, value in arguments.items())


def on_device(device, values):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in values.items()}


class Call:
    """`case`'s op on `device`, with `values` (CPU tensors and scalars, by name) as its arguments.

    `layout` is that of every tensor, or `{name: layout}` for those that are not dense.
    `workspace` is a `fi.Workspace`, True for the shared one, or False for none.
    """

    def __init__(self, case, values, device, *, layout="dense", seed=0, workspace=True):
        self.case, self.layout = case, layout
        self.workspace = None
        if workspace and case.takes_workspace:
            self.workspace = shared_workspace(device) if workspace is True else workspace

        self._set_values(values)
        blanks = {name: poisoned(self.plain[name].shape, self.plain[name].dtype) for name in case.results}
        rng = random.Random(seed)
        layouts = layout if isinstance(layout, dict) else dict.fromkeys(values | blanks, layout)
        self.buffers = {
            name: Buffer(value, device, layouts.get(name, "dense"), rng, name in case.packed)
            for name, value in (values | blanks).items()
            if isinstance(value, torch.Tensor)
        }
        tensors = {name: buffer.tensor for name, buffer in self.buffers.items()}
        self.outs = {name: tensors.pop(name) for name in case.results}
        self.arguments = values | tensors
        if self.workspace:
            self.arguments |= {"counters": self.workspace.counters}

    def _set_values(self, values):
        first, activations = next(iter(values.items()))
        self.dtype = activations.dtype
        with RoundedProducts(self.dtype):
            self.plain = self._reference(values)
        # A reference computes in the precision of its first argument.
        self.exact = None if self.case.bitwise else self._reference(values | {first: activations.double()})

    def _reference(self, values):
        mutated = {name: values[name].clone() for name in self.case.mutated if name in values}
        if next(iter(values.values())).dtype == torch.float64:
            mutated |= {name: mutated[name].double() for name in ("lse", "logprobs") if name in mutated}
        returned = getattr(reference, self.case.name)(**(values | mutated))
        return dict(zip(self.case.results, as_tuple(returned), strict=True)) | mutated

    def load(self, values):
        """Put new data, of the same shapes, at the same addresses."""
        self._set_values(values)
        for name, buffer in self.buffers.items():
            buffer.load(values[name]) if name in values else buffer.reset()

    def reset(self):
        for name in self.plain:
            self.buffers[name].reset()

    def run(self):
        """Call the overload that allocates nothing."""
        self.case.in_place(**self.arguments, **self.outs)
        return self

    def entry_point(self, form):
        """A function and its keywords, for `form` "default", "out", "wrapper" or "wrapper-out"."""
        outs = self.outs if form.endswith("out") else {}
        if not form.startswith("wrapper"):
            return self.case.in_place if outs else self.case.default, self.arguments | outs
        keywords = {
            name.removesuffix("_factor"): x for name, x in self.arguments.items() if name != "counters"
        }
        workspace = {"workspace": self.workspace} if self.workspace else {}
        return getattr(fi, self.case.name), keywords | outs | workspace

    def read(self, returned=None):
        """All that the op wrote or `returned`, on the host. Fails if it wrote anywhere else."""
        __tracebackhide__ = True
        results = {}
        for name, buffer in self.buffers.items():
            if name in self.plain:
                results[name], guarded = buffer.read()
                self.fail_on(name, None if guarded else "was written out of bounds")
            else:
                self.fail_on(name, None if buffer.is_unchanged() else "is an input, and was written")
        if self.workspace and (counters := self.workspace.counters.cpu()).any():
            dirty = counters.nonzero().flatten()[:8]
            problem = f"{dirty.tolist()} were left at {counters[dirty].tolist()}"
            self.workspace.counters.zero_()  # Or every later test would fail too.
            self.fail_on("counters", problem)
        if returned is not None:
            results |= dict(zip(self.case.results, as_tuple(returned), strict=True))
            # What is unwritten is replaced and never read, since initcheck would report that.
            for name, mask in self.case.unwritten(results).items() if self.case.unwritten else ():
                written = results[name][~mask]
                results[name] = torch.full_like(results[name], torch.nan).masked_scatter_(~mask, written)
            results = {name: x.cpu() for name, x in results.items()}
        return results

    def check(self, returned=None):
        """Compare what the op wrote or `returned` with the reference, and return it."""
        __tracebackhide__ = True
        return self.compare(self.read(returned))

    def compare(self, results):
        __tracebackhide__ = True
        for name, actual in results.items():
            plain = self.plain[name]
            if (actual.shape, actual.dtype) != (plain.shape, plain.dtype):
                problem = f"should be {describe({name: plain})}, and is {describe({name: actual})}"
            elif self.case.bitwise or not actual.is_floating_point():
                problem = difference(actual, plain)
            elif actual.element_size() == 1:
                problem = fp8_inaccuracy(actual, plain)
            else:
                log_of = {"lse": self.dtype, "logprobs": torch.float32}.get(name)
                problem = inaccuracy(actual, plain, self.exact[name], log_of)
            self.fail_on(name, problem)
        return results

    def check_same_bits(self, earlier, returned=None, when="on a second call"):
        __tracebackhide__ = True
        for name, actual in self.read(returned).items():
            self.fail_on(f"{when}, {name}", difference(actual, earlier[name]))

    def check_nothing_written(self, when):
        __tracebackhide__ = True
        for name, buffer in self.buffers.items():
            self.fail_on(f"{when}, {name}", None if buffer.is_unchanged() else "was written")

    def fail_on(self, name, problem):
        __tracebackhide__ = True
        if problem:
            arguments = describe(self.arguments | self.outs)
            raise AssertionError(f"{name} {problem}\n{self.case.name}({arguments}), {self.layout} layout")
