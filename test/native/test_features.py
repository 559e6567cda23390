"""A GPU uses the features that both it and the code loaded on it have."""

from expecttest import assert_expected_inline
from trials import run_check


def test_each_gpu_gets_the_features_of_its_code(tmp_path):
    status, printed = run_check("features_check.cpp", tmp_path)
    assert status == 0, printed
    assert_expected_inline(
        printed,
        """\
H100: 227 KB, PDL, clusters, wgmma; sampling 5 x 114 KB; norm 4
A100: 99 KB; sampling 1 x 44 KB; norm 1
L4: 99 KB; sampling 1 x 44 KB; norm 1
B200: 227 KB, PDL, clusters; sampling 8 x 114 KB; norm 4
5090: 99 KB, PDL, clusters; sampling 8 x 50 KB; norm 4
H100 with 8.0's code: 99 KB; sampling 1 x 44 KB; norm 1
H100 with Blackwell's code: 227 KB, PDL, clusters; sampling 5 x 114 KB; norm 4
B200 with 8.0's code: 99 KB; sampling 1 x 44 KB; norm 1
""",
    )
