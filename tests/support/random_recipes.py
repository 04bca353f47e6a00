"""Random recipes for one kernel. They use every operator and launch key, and many cases break a rule."""

SOURCE = """
struct alignas(64) Map { char bytes[128]; };
__global__ void __launch_bounds__(512) k(const float4* x, float* s, int i, double f, const __grid_constant__ Map map) {
  __shared__ volatile float held[64];
  held[threadIdx.x % 64] = x->x + i + f + map.bytes[0];
  *s = held[1];
}
"""
_BINARY = ["+", "-", "*", "//", "%", "+", "*", "&", "|", ">>", "<<", "**"]
_FUNCTIONS = {"min": 2, "max": 3, "abs": 1, "clamp": 3, "cdiv": 2, "round_up": 2, "next_pow2": 1, "prev_pow2": 1, "gcd": 2}  # fmt: skip


def condition(draw, names, depth):
    left, right = (number(draw, names, depth - 1) for _ in range(2))
    return draw.choice([
        f"{left} {draw.choice(['<', '<=', '==', '!=', '>', '>='])} {right}",
        f"{left} > 2 and {right} != 5",
        f"{left} % 2 == 0 or not {right}",
        f"0 < {left} <= {right}",
        f"{left} in (1, 2, {right})",
        f"word {draw.choice(['==', '!='])} {draw.choice(['f16', repr('float16'), repr('other')])}",
    ])  # fmt: skip


def number(draw, names, depth):
    """Mostly an integer. Now and then it is a float or text for some cases, or it overflows."""
    if depth <= 0 or draw.random() < 0.25:
        return str(draw.choice([*names, *names, "target.sms", "x.alignment", 1, 2, 3, 16]))
    parts = [number(draw, names, depth - 1) for _ in range(3)]
    kind = draw.random()
    if kind < 0.45:
        return f"({parts[0]} {draw.choice(_BINARY)} {parts[1]})"
    if kind < 0.75:
        name = draw.choice(list(_FUNCTIONS))
        return f"{name}({', '.join(parts[: _FUNCTIONS[name]])})"
    if kind < 0.9:
        return f"({parts[0]} if {condition(draw, names, depth)} else {parts[1]})"
    odd = draw.choice([f"{parts[0]} / 2", "r", "word", "sizeof(word)", f"-{parts[0]}", "2**62"])
    return f"({odd} if n % 4 == 1 else {parts[1]})"


def recipe(draw):
    names = ["n", "m", "q"]
    lets = {"word": "f16 if m % 3 == 0 else 'half' if m % 3 == 1 else 'other'"}
    for index in range(3):
        lets[f"v{index}"] = number(draw, names, 2)
        names.append(f"v{index}")

    def mostly(usual, most):
        return draw.choice([usual, usual, usual, f"{number(draw, names, 1)} % {most}"])

    launch = {
        "call": f"k(x, s, {draw.choice(['n', 'q', 'm * n * 4096'])}, 1.0 * {number(draw, names, 2)}, map)",
        "grid": [draw.choice(["2 * n", number(draw, names, 2)]), mostly("1", 70000)],
        "block": mostly("32 * (1 + m % 16)", 1100),
        "cluster": mostly("1 + m % 2", 10),
        "smem": mostly("n % 64 * 1024", 240000),
        "carveout": draw.choice(["64KB", mostly("m", 110), "'8KB' if n % 2 else '228KB' if m else 7"]),
        "cooperative": draw.choice(["false", "m % 5 == 1"]),
        "overlap": draw.choice(["false", "m % 7 == 1"]),
        "overlap_stream": "m % 7 == 2",
        "when": draw.choice(["true", condition(draw, names, 1)]),
    }  # fmt: skip
    tensor_map = {
        "buffer": "x",
        "box": [mostly("1 + n % 8", 300), mostly("8", 20)],
        "swizzle": mostly("32 * (m % 2)", 65),
        "when": draw.choice(["false", "n > 0", condition(draw, names, 1)]),
    }
    lines = [
        'source = "k.cu"',
        'args = ["x: f32[n, 4 * m]", "q: i32", "r: f64"]',
        f'scratch = ["s: f32[{mostly("n + 1", 999)}]"]',
        f'require = ["n != 7 and v0 != 4", "m < 6 or {condition(draw, names, 1)}"]',
        f"budget = {{ occupancy = {draw.choice([1, 2, 0.1])} }}",
    ]
    for title, table in (("let", lets), ("launch", launch), ("tensor_maps.map", tensor_map)):
        lines += [f"[{title}]", *(f"{key} = {_toml(value)}" for key, value in table.items())]
    return "\n".join(lines)


def _toml(value):
    return f'"{value}"' if isinstance(value, str) else f"[{', '.join(map(_toml, value))}]"


def case(draw):
    """The numbers, and the elements by which `x` is off its alignment."""
    numbers = {
        "n": draw.choice([draw.randrange(12), draw.randrange(300), 2 ** draw.randrange(34)]),
        "m": draw.choice([draw.randrange(9), draw.randrange(9), draw.randrange(200)]),
        "q": draw.choice([draw.randrange(-4, 9), draw.randrange(2**31)]),
        "r": draw.randrange(-64, 64) / 8,
    }
    return numbers, draw.choice([0, 0, 0, 0, 0, 0, 1, 4])


# Recipes for a second kernel, whose buffers may be views or absent.

VIEWS_SOURCE = """
struct alignas(64) Map { char bytes[128]; };
__global__ void k(const float* x, const float* b, float* y, long long s0, long long s1, long long s2,
                  long long s3, int given, float gain, const __grid_constant__ Map map) {}
"""
_SIZES = ["n", "m", "1", "2", "n + 1", "twice"]


def views_recipe(draw):
    """Return its text. `x` tells both dimensions, so that no call has to pass them."""
    x = [draw.choice(["n", "*n"]), *draw.sample(_SIZES, draw.randrange(2)), "4 * m"]
    shapes = {"x": x, **{name: draw.choices(_SIZES, k=draw.randrange(1, 4)) for name in "by"}}
    strides = [f"{name}.stride({axis})" for name in shapes for axis in range(len(shapes[name]))]
    read = [draw.choice(["x.stride(0)", "0"]), *draw.sample(strides, 3)]
    if draw.random() < 0.2:
        shapes["b"][0] = "x.stride(0) % 5"
    optional = [name for name in "by" if draw.random() < 0.6]
    marks = {"x": "", "b": "", "y": draw.choice(["inout ", "inout ", "out "])}
    args = [
        f"{name}: {'optional ' if name in optional else ''}{marks[name]}f32[{', '.join(shape)}]"
        for name, shape in shapes.items()
    ]
    given = " + ".join(["0", *(f"({2**i} if {n}.given else 0)" for i, n in enumerate(optional))])
    require = draw.choice(["true", "true", f"{read[1]} % 3 != 2", f"{read[2]} < 40"])
    mapped = draw.choice("xxxb")
    tensor_map = {
        "buffer": mapped,
        "box": ["1"] * (len(shapes[mapped]) - 1) + ["4"],
        "when": draw.choice(["false", "n > 0 and m > 0", "m % 2 == 1"]),
    }
    if draw.random() < 0.2:
        tensor_map |= {"shape": ["4"], "box": ["4"]}
    lines = [
        'source = "views.cu"',
        f"args = {[*args, f'gain: f32 = {draw.randrange(-9, 9) / 10}']}",
        f'require = ["{require}"]',
        'let = { half = "6 // (4 - n)", twice = "2 * abs(half)" }',
        f'launch = {{ call = "k(x, b, y, {", ".join(read)}, {given}, gain, map)", grid = "n", block = 1 }}',
        "[tensor_maps.map]",
        *(f"{key} = {_toml(value)}" for key, value in tensor_map.items()),
    ]  # fmt: skip
    return "\n".join(lines)


def strides_for(draw, shape, read):
    """Mostly strides that a recipe which reads the axes in `read` accepts, and else any."""
    strides, nested = [], 1
    for axis in reversed(range(len(shape))):
        stride = nested
        if draw.random() < (0.6 if axis in read or shape[axis] == 1 else 0.04):
            stride = draw.choice([nested + 4, nested + 4, 2 * nested, 8 * nested, nested + 1, 0, 1, -nested])  # fmt: skip
        strides.insert(0, stride)
        if shape[axis] != 1:
            nested = stride * shape[axis]
    return strides
