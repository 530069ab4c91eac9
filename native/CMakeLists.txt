cmake_minimum_required(VERSION 3.19)

if(CMAKE_HOST_WIN32)
  set(QDIFF_TARGET x86_64-windows-gnu)
endif()
if(QDIFF_TARGET)
  include(zig.cmake)
endif()
project(qdiff LANGUAGES CXX)

option(QDIFF_WERROR "Treat warnings as errors" OFF)
option(QDIFF_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(NOT Python_INCLUDE_DIR)  # pip names it, and so does a build for another system.
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  set(Python_INCLUDE_DIR ${Python_INCLUDE_DIRS})
endif()

# `exact` forbids fused and reordered floats, whatever flags the environment brings.
set(flags -Wall -Wextra -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
# The kernels unroll their own loops, and GCC's wider searches take minutes on the result.
list(APPEND flags -O2 -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:--param=max-combine-insns=2>)
if(QDIFF_WERROR)
  list(APPEND flags -Werror)
endif()
if(QDIFF_SANITIZE)
  list(APPEND flags -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -DQDIFF_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(_native MODULE blocks.cpp module.cpp platform.cpp pool.cpp products.cpp program.cpp)
target_include_directories(_native SYSTEM PRIVATE ${Python_INCLUDE_DIR})
target_compile_options(_native PRIVATE ${flags})
target_compile_definitions(_native PRIVATE
  QDIFF_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set_target_properties(_native PROPERTIES PREFIX "" SUFFIX .so)
if(NOT SKBUILD OR SKBUILD_SABI_COMPONENT)  # A Python without the GIL has no stable ABI.
  target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000)
  set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
endif()
if(WIN32)
  set_target_properties(_native PROPERTIES SUFFIX .pyd)
  target_link_libraries(_native PRIVATE ${Python_INCLUDE_DIR}/../libs/python3.lib)
elseif(APPLE)
  target_link_options(_native PRIVATE LINKER:-undefined,dynamic_lookup)  # Python's own symbols.
  if(QDIFF_TARGET)
    set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)  # Zig's linker crashes on -bundle.
  endif()
else()
  find_package(Threads REQUIRED)
  target_link_libraries(_native PRIVATE Threads::Threads)
endif()
install(TARGETS _native LIBRARY DESTINATION qdiff)

# One copy of the kernels. The plainest come first: of two copies of a function from a shared
# header, the linker keeps the first.
function(add_kernels isa header)
  add_library(${isa} OBJECT kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE
    QDIFF_ISA=${isa} QDIFF_ISA_NAME="${isa}" QDIFF_ISA_HEADER="isa/${header}.h")
  target_compile_options(${isa} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

add_kernels(scalar scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(NOT QDIFF_TARGET)  # Zig would take it for leave to use all of Haswell's instructions.
    list(APPEND avx2 -mtune=haswell)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 avx2 ${avx2})
  add_kernels(avx512 avx512 ${avx512})
  add_kernels(avx512vnni avx512 ${avx512} -mavx512vnni)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" QDIFF_ASSEMBLES_AMX)
  if(QDIFF_ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_compile_definitions(avx512vnni PRIVATE QDIFF_AMX)
    target_compile_definitions(_native PRIVATE QDIFF_AMX)
  endif()
elseif(APPLE)
  add_kernels(neon neon)  # The compiler's default is the M1.
elseif(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon -march=armv8.2-a+dotprod)
  add_kernels(i8mm i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
