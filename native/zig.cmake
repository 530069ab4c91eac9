# Builds for QDIFF_TARGET with the Clang and the system libraries in PyPI's package `ziglang`.
#
# MSVC lacks the kernels' vector extensions, so every build for Windows is made this way. It needs
# nothing installed, and it is the same compiler on Windows as in the tests under Wine.
execute_process(
  COMMAND ${Python_EXECUTABLE} -X utf8 -c "import ziglang; print(ziglang.__path__[0], end='')"
  OUTPUT_VARIABLE folder ENCODING UTF-8 COMMAND_ERROR_IS_FATAL ANY)
file(TO_CMAKE_PATH "${folder}" folder)
find_program(ZIG zig PATHS "${folder}" NO_DEFAULT_PATH REQUIRED)
set(CMAKE_CXX_COMPILER "${ZIG}" c++ --target=${QDIFF_TARGET})
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)  # Zig's linker cannot list what it read.
# Zig compiles its C++ library anew for each choice of these, so CMake's trials make the same one.
string(APPEND CMAKE_CXX_FLAGS_INIT " -O2 -g0 -s")
