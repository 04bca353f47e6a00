"""The flags that `kbuild init` reads from the build files around a source."""

import pytest

from kbuild.deliver.adopt.build_files import read_build_files

SETUP = """
import os
open("ran", "w")
TILE = 64
flags = ["-O3", "--expt-relaxed-constexpr", f"-DTILE={TILE}", f"-DUNKNOWN={os.cpu_count()}"]
if torch.version.hip:
    flags += ["-DUSE_ROCM"]
elif os.getenv("DEBUG"):
    flags.append("-DSLOW")
else:
    flags.append("--use_fast_math")
CUDAExtension(
    include_dirs=[os.path.join(here, "third", "inc"), "/usr/include", "absent"],
    define_macros=[("WITH_CUDA", None), ("LEVEL", 2)],
)
"""
CMAKE = """
# add_definitions(-DCOMMENTED)
set(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} --expt-relaxed-constexpr -O3")
set(CMAKE_CUDA_FLAGS_DEBUG "-DSLOW")
if(WIN32)
  add_definitions(-DUSE_ROCM)
else()
  target_compile_options(ops PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
endif()
if(USE_CUDA)
  target_compile_definitions(ops PUBLIC TILE=64 WITH_CUDA -DLEVEL=2 UNKNOWN=${OTHER})
endif()
target_include_directories(ops PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/third/inc)
"""


@pytest.mark.parametrize(("name", "text"), [("setup.py", SETUP), ("CMakeLists.txt", CMAKE)])
def test_what_bears_on_device_code_is_read_and_nothing_is_run(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "third/inc").mkdir(parents=True)
    (tmp_path / name).write_text(text)
    settings = read_build_files([tmp_path])
    assert settings.flags == ["--expt-relaxed-constexpr", "--use_fast_math"]
    assert settings.macros == {"TILE": "64", "WITH_CUDA": "1", "LEVEL": "2"}
    assert settings.macros_for("float tile[TILE];") == {"TILE": "64"}
    assert settings.include == [tmp_path / "third/inc"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"print 'nvcc -DOLD'", b"\xff\x80 nvcc", b"nvcc\0"])
def test_a_file_that_cannot_be_parsed_gives_no_flags(tmp_path, content):
    (tmp_path / "setup.py").write_bytes(content)
    assert read_build_files([tmp_path]).macros == {}
