import pytest

from kbuild.device.cuda.errors import as_device_lost
from kbuild.device.protocol import DeviceLost, MisalignedAccess
from kbuild.runtime.driver import DriverError


@pytest.mark.parametrize(
    ("code", "is_misaligned"),
    [("CUDA_ERROR_MISALIGNED_ADDRESS", True), ("CUDA_ERROR_ILLEGAL_ADDRESS", False)],
)
def test_a_driver_error_loses_the_device_and_a_misaligned_access_is_told_apart(code, is_misaligned):
    error = DriverError("cuStreamQuery failed")
    error.code_name = code
    with pytest.raises(DeviceLost, match=code) as lost, as_device_lost():
        raise error
    assert isinstance(lost.value, MisalignedAccess) == is_misaligned
