"""An application of the `demo` wheel. Its argument is the folder that has torch."""

import sys

sys.path.append(sys.argv[1])
sys.modules.update(kbuild=None, pycuda=None)

import demo  # noqa: E402
import torch  # noqa: E402

for shape in ((16, 2**20), (1000, 33), (0, 5)):
    x = torch.randn(shape, device="cuda")
    for _ in range(2):
        assert all(map(torch.equal, demo.row_max(x), x.max(1)))
for m, n, k in ((256, 512, 4096), (77, 130, 203)):
    a, b = (torch.randint(2, (rows, k), device="cuda").bfloat16() for rows in (m, n))
    assert torch.equal(demo.gemm_bf16(a, b, a[0, :0]), (a.float() @ b.T.float()).bfloat16())
x, v = torch.arange(4.0, device="cuda"), torch.tensor([2.0, 3.0], device="cuda")
assert demo.k(x, v).tolist() == [2, 5, 6, 11]
op = demo.load("row_max").torch_op()
assert (
    torch.compile(lambda x: op(x)[1] + 1, fullgraph=True, backend="aot_eager")(x[None]).item() == 4
)
