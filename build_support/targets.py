"""Which GPUs a build is for, and the code that nvcc makes for each."""

import re
import shutil
import subprocess
import sys
from typing import NamedTuple

OLDEST = 80
# The portable kernels use nothing newer than compute_90's PTX, so all later GPUs share one front-end pass.
NEWEST_PTX = 90
# torch's names, with its meanings, and ours for the full build.
NAMES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "all": "8.0 9.0 10.0 12.0+PTX",
}


class Target(NamedTuple):
    """In nvcc's names: `sm_80` is machine code, and `compute_80` PTX."""

    ptx: str
    code: str

    @property
    def flag(self) -> str:
        return f"-gencode=arch={self.ptx},code={self.code}"


HOPPER = Target("compute_90a", "sm_90a")


def say(message: str) -> None:
    print(f"torch_fi_ops: {message}", file=sys.stderr, flush=True)


def local_gpus() -> list[str]:
    """The compute capabilities of this machine's GPUs that the kernels can run on, such as "9.0"."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    found = re.findall(
        r"^\d+\.\d$", subprocess.run(query, capture_output=True, text=True).stdout, re.MULTILINE
    )
    return sorted({gpu for gpu in found if _number(gpu) >= OLDEST}, key=_number)


def parse(wanted: str, known: list[int]) -> list[Target]:
    """The targets of a TORCH_CUDA_ARCH_LIST, for an nvcc that has machine code for `known`."""
    targets = []
    for entry in (entry for word in wanted.replace(";", " ").split() for entry in _expand(word)):
        match = re.fullmatch(r"(\d+\.\d)[af]?(\+PTX)?", entry)
        if match is None:
            sys.exit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}, but needs entries such as 8.0, 9.0+PTX, Hopper, "
                "native or all"
            )
        if (number := _number(match[1])) < OLDEST:
            say(f"leaving out {entry}: the kernels need 8.0 or newer")
            continue
        # The machine code of X.0 also runs on the later GPUs of that major version.
        nearest = next((other for other in (number, number // 10 * 10) if other in known), 0)
        ptx = f"compute_{min(nearest or NEWEST_PTX, NEWEST_PTX)}"
        if nearest != number:
            say(f"this nvcc does not know {match[1]}, which will run {f'sm_{nearest}' if nearest else 'PTX'}")
        if nearest:
            targets.append(HOPPER if nearest == 90 else Target(ptx, f"sm_{nearest}"))
        if match[2] or not nearest:
            targets.append(Target(ptx, ptx))
    if not targets:
        sys.exit(f"TORCH_CUDA_ARCH_LIST is {wanted!r}, but needs an entry of 8.0 or newer")
    return list(dict.fromkeys(targets))


def portable_on_hopper(version: str) -> Target:
    """Machine code with which an H100 runs what another GPU would: the PTX of `version`."""
    if version not in ("8.0", "8.6", "8.9", "9.0"):
        sys.exit(f"FI_PORTABLE is {version!r}, but must be 8.0, 8.6, 8.9 or 9.0")
    return Target(f"compute_{_number(version)}", "sm_90")


def describe(targets: list[Target]) -> str:
    """What `python -m torch_fi_ops` reports. Only `portable_on_hopper` makes plain sm_90."""
    return " ".join(f"{code}({ptx})" if code == "sm_90" else code for ptx, code in targets)


def _expand(word: str) -> list[str]:
    if word == "native":
        return local_gpus() or sys.exit(
            "TORCH_CUDA_ARCH_LIST has 'native', but nvidia-smi lists no GPU of 8.0 or newer"
        )
    if (name := word.removesuffix("+PTX")) in NAMES and name != word:
        return f"{NAMES[name].removesuffix('+PTX')}+PTX".split()
    return NAMES.get(word, word).split()


def _number(capability: str) -> int:
    return int(capability.replace(".", ""))
