def reference(a, b, a_scale, b_scale, bias, SCALING):
    if SCALING == "block":
        n, k = b.shape
        a_scale = a_scale.repeat(128, axis=1)[:, :k]
        b_scale = b_scale.repeat(128, axis=0)[:n].repeat(128, axis=1)[:, :k]
    c = (a * a_scale) @ (b * b_scale).T
    return c if bias is None else c + bias
