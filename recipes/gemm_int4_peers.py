"""gemm_int4's weights in the forms that its peers take."""

import torch


def _unpack(b):
    places = torch.arange(4, device=b.device).view(4, 1, 1) + 4 * torch.arange(2, device=b.device)
    words = b.view(torch.int32).view(len(b), -1, 1, 4, 1)
    return (words >> 4 * places.int() & 15).to(torch.uint8).view(len(b), -1)


def pack_for_torch(b):
    q = _unpack(b)
    inner_k_tiles = 8
    return torch._convert_weight_to_int4pack(q[:, ::2] << 4 | q[:, 1::2], inner_k_tiles)


def dequantise(b, scales_and_zeros):
    scale, zero = scales_and_zeros.permute(2, 1, 0).unsqueeze(-1)
    q = _unpack(b).view(len(b), -1, 128).to(scale.dtype)
    return torch.addcmul(zero, q - 8, scale).reshape(len(b), -1)
