"""The generic headers take the fp8 types as element types."""

import pytest
from conftest import ROOT

pytestmark = pytest.mark.parametrize("dtype", ["f8e4m3", "f8e5m2"])


def assert_verifies(box, device, recipe, *settings):
    options = [f"--set={each}" for each in settings]
    outcome = box.json("verify", recipe, "--device", device, "--no-edges", *options)
    assert set(outcome.statuses) == {"pass"}, outcome.out + outcome.err


def copy_shipped_recipe(box, name, dtype):
    text = (ROOT / f"recipes/{name}.toml").read_text()
    box.write(f"{name}.toml", text.replace(f'backward = "{name}_backward"', ""))  # it has no fp8
    box.edit(f"{name}.toml", 'T = ["f32"', f'T = ["{dtype}", "f32"')
    return f"{name}.toml"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("row_sum", "rows=3 cols=1001 x=auto"),
        ("col_max", "rows=70 cols=24 x=normal x=nan"),
        # -448 is the least f8e4m3, so it must not stand for the elements beyond the row's end.
        ("softmax", "rows=2 cols=4 x=auto x=np.full(shape,-448.0) y=auto"),
    ],
)
def test_shipped_templates_take_fp8(box, device, dtype, name, settings):
    recipe = copy_shipped_recipe(box, name, dtype)
    assert_verifies(box, device, recipe, f"T={dtype}", *settings.split())


def test_register_and_shared_tiles_hold_fp8(box, device, dtype):
    recipe = copy_shipped_recipe(box, "transpose", dtype)
    box.edit(recipe, '"16 // sizeof(T)"', "8")  # a square of 16 x 16 would spill
    sizes = "rows=120", "cols=128", "cols=70"  # one case for each of its two kernels
    assert_verifies(box, device, recipe, f"T={dtype}", *sizes, "x=auto", "y=auto")


def test_narrow_overflows_as_numpy_does(box, device, dtype):
    box.kernel(
        """
        #include <kbuild/element.cuh>
        __global__ void k(const float* x, unsigned char* bits, float* larger) {
          const {{ T }} narrowed = kb::narrow<{{ T }}>(x[threadIdx.x]);
          bits[threadIdx.x] = narrowed.__x;
          larger[threadIdx.x] = float(kb::maximum(narrowed, {{ T }}(2.0f)));
        }
        """,
        f"""
        args = ["x: f32[10]", "bits: out u8[10]", "larger: out f32[10]"]
        scratch = ["unused: T[1]"]  # C++ gets an fp8 type only if a buffer has one
        variants = {{ T = ["{dtype}"] }}
        launch = {{ grid = 1, block = 10 }}
        reference = {{ bits = "reference.py:bits", larger = "reference.py:larger" }}
        cases = [{{ x = "np.array([1.3, -448, 464, 465, -465, 57344, 61439, 61440, np.inf, -np.inf])" }}]
        """,
    )
    box.write(
        "reference.py",
        f"""
        import numpy as np
        from kbuild.runtime.dtypes import DTYPES

        def bits(x):
            return x.astype(DTYPES["{dtype}"].numpy).view(np.uint8)

        def larger(x):
            return np.maximum(x.astype(DTYPES["{dtype}"].numpy).astype(np.float32), 2)
        """,
    )
    assert_verifies(box, device, "k.toml")
