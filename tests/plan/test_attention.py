"""The shipped attention: views, masks that are formulas, and blocks that take several works."""

import math

import pytest

import kbuild

STRIPES = """
extends = "attention.toml"
variants = { T = ["f16"], CAUSAL = [false] }
let.work_slabs = 3
formulas.mask = "key // 128 % 2 == head % 2 and query >= 3"
formulas.score_mod = "score - abs(query - key) / (8 * heads + sequence)"
"""


def positions(torch, q, k):
    q_len, kv_len = q.shape[2], k.shape[2]
    rows, keys = (torch.arange(length, device=q.device) for length in (q_len, kv_len))
    return rows[:, None] + kv_len - q_len, keys


def assert_attends(torch, results, q, k, v, bias, scale=None):
    """`bias` is added to the scores, and is -inf where the mask hides a key."""
    q, k, v = (each.double() for each in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    wanted = attend(q, k, v, bias.double(), scale=scale, enable_gqa=True).nan_to_num()
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q @ keys.mT * (scale or q.shape[3] ** -0.5) + bias
    torch.testing.assert_close(results[0].double(), wanted, rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(results[1].double(), scores.logsumexp(3), rtol=1e-5, atol=1e-5)


def hiding(torch, is_visible):
    return torch.where(is_visible, 0.0, -math.inf)


@pytest.mark.slow
def test_it_takes_the_views_of_a_fused_projection(box, shared_cache, torch, device):
    torch.manual_seed(0)
    fused = torch.randn(2, 75, 6, 128, dtype=torch.float16, device=device)
    q, k, v = fused.transpose(1, 2).split([4, 1, 1], dim=1)
    k, v = k[:1].expand(2, -1, -1, -1), v.expand(-1, 1, -1, -1)  # The sequences share their keys.
    padded = torch.full((2, 76, 4, 136), 7.0, dtype=torch.float16, device=device)
    out = padded[:, :75, :, :128].transpose(1, 2)
    results = kbuild.load("attention", device=device)(q, k, v, out=out, lse=True, scale=0.3)
    assert_attends(torch, results, q, k, v, torch.zeros(75, 75, device=device), scale=0.3)
    assert (padded[:, 75] == 7).all() and (padded[..., 128:] == 7).all()


@pytest.mark.slow
def test_a_block_goes_from_one_work_to_the_next(box, shared_cache, torch, device):
    torch.manual_seed(0)
    q = torch.randn(70, 4, 2, 64, dtype=torch.float16, device=device)
    k, v = torch.randn(2, 70, 2, 130, 64, dtype=torch.float16, device=device)
    attention = kbuild.load("attention", device=device)
    for _ in range(1 if device == "cpu" else 3):
        results = attention(q, k, v, lse=True)
        assert_attends(torch, results, q, k, v, torch.zeros(2, 130, device=device))


@pytest.mark.slow
def test_a_mask_of_one_line_is_obeyed_and_its_empty_tiles_are_not_read(box, torch, device):
    torch.manual_seed(0)
    box.write("stripes.toml", STRIPES)
    q = torch.randn(2, 2, 300, 64, dtype=torch.float16, device=device)
    k, v = torch.randn(2, 2, 2, 290, 64, dtype=torch.float16, device=device)
    k[:, :, 200:] *= 4  # The rows' largest scores then rise by more than the softmax lets pass.
    query, key = positions(torch, q, k)
    head, sequence = torch.arange(2, device=device)[:, None, None], torch.arange(2, device=device)
    bias = hiding(torch, (key // 128 % 2 == head % 2) & (query >= 3))
    bias = bias - (query - key).abs() / (16 + sequence[:, None, None, None])
    poisoned = v.clone()
    poisoned[:, 0, 128:256] = poisoned[:, 1, 256:] = math.nan
    results = kbuild.load("stripes.toml", device=device)(q, k, poisoned, lse=True)
    assert_attends(torch, results, q, k, v, bias)
    assert not results[0][:, :, :13].any()
    case = ["batch=1", "heads=2", "kv_heads=1", "q_len=9", "kv_len=140", "d=64"]
    options = [f"--device={device}", "--no-edges", *(f"--set={each}" for each in case)]
    assert box.run("verify", "stripes.toml", *options).code == 0


@pytest.mark.parametrize(
    ("setting", "condition"),
    [
        ("d=96", "d in (64, 128)"),
        ("heads=13", "heads % kv_heads == 0"),
        ("scale=-1", "scale >= 0"),
        ("k.stride(2)=132", "k.alignment >= 16"),
    ],
)
def test_a_call_that_it_cannot_serve_is_refused(box, setting, condition):
    outcome = box.run("plan", "attention", "--set=T=bf16", f"--set={setting}")
    assert outcome.code == 2 and condition in outcome.err


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_drawn_shapes_agree_with_torch_and_repeat_their_bits(box, shared_cache, torch, seed):
    torch.manual_seed(seed)
    q_len, kv_len = (2 ** (13 * torch.rand(2))).int().tolist()
    batch, kv_heads, group = torch.randint(1, 4, [3]).tolist()
    d, is_causal, window = (64, 128)[seed % 2], seed % 4 < 2, 1 + kv_len // 3
    q = torch.randn(batch, kv_heads * group, q_len, d, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, batch, kv_heads, kv_len, d, dtype=torch.float16, device="cuda")
    query, key = positions(torch, q, k)
    is_visible = (key <= query) | (not is_causal)
    for name, scalars, visible in [
        ("attention", [], is_visible),
        ("attention_window", [window], is_visible & ((query - key).abs() < window)),
    ]:
        kernel = kbuild.load(name, CAUSAL=is_causal)
        results = kernel(q, k, v, *scalars, lse=True)
        assert_attends(torch, results, q, k, v, hiding(torch, visible))
        assert torch.equal(results[0], kernel(q, k, v, *scalars)[0])


@pytest.mark.gpu
def test_heads_past_2_to_the_32_elements_are_reached(box, shared_cache, torch):
    torch.manual_seed(0)
    memory = torch.empty(2, 2**32 + 2**20, dtype=torch.float16, device="cuda")
    q, k, v, out = memory[:, : 4 * 2 * 200 * 128].normal_().view(2, 4, 2, 200, 128).unbind(1)
    results = kbuild.load("attention")(q, k, v, out=out, lse=True)
    assert_attends(torch, results, q, k, v, torch.zeros(200, 200, device="cuda"))
