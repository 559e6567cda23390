# ruff: noqa: E501
"""The schemas and error messages that users see. `EXPECTTEST_ACCEPT=1` rewrites them after a change."""

from calls import Call
from cases import PAGED_DECODE, every_case
from expecttest import Expect
from pins import PINS
from refusals import bad_arguments, bad_workspaces, refusal


def messages(case, calls):
    return [f"{label} -> {refusal(case.in_place, keywords)}" for label, keywords in calls.items()]


@every_case
def test_schemas_and_messages(case):
    schemas = [str(overload._schema) for _, overload in sorted(case.overloads.items())]
    calls = bad_arguments(Call(case, case.values("full"), "cpu"))
    PINS[case.name].assert_expected("\n".join([*schemas, "", *messages(case, calls), ""]))


def test_workspace_messages():
    calls = bad_workspaces(Call(PAGED_DECODE, PAGED_DECODE.values("bare"), "cpu"))
    WORKSPACE.assert_expected("\n".join([*messages(PAGED_DECODE, calls), ""]))


WORKSPACE = Expect("""\
scratch missing -> paged_decode: counters was given without scratch, but a workspace needs both
scratch too small -> paged_decode: scratch has 4095 bytes, but must have at least 4096 on this device; torch_fi_ops.Workspace has the right size
scratch not contiguous -> paged_decode: scratch has strides [0], but is written, so its elements must not overlap
scratch misaligned -> paged_decode: scratch starts 1 bytes past a multiple of 16, but must be aligned to 16
scratch in fp32 -> paged_decode: scratch is float32, but must be uint8
counters missing -> paged_decode: scratch was given without counters, but a workspace needs both
counters too few -> paged_decode: counters has 508 bytes, but must have at least 512 on this device; torch_fi_ops.Workspace has the right size
counters too few bytes -> paged_decode: counters has 511 bytes, but must have at least 512 on this device; torch_fi_ops.Workspace has the right size
counters not contiguous -> paged_decode: counters has strides [2], but must be contiguous
counters misaligned -> paged_decode: counters starts 1 bytes past a multiple of 16, but must be aligned to 16
counters in fp32 -> paged_decode: counters is float32, but must be int32 or uint8
counters inside scratch -> paged_decode: counters overlaps scratch, but must have memory of its own
""")
