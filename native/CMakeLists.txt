cmake_minimum_required(VERSION 3.18)
project(qdiff LANGUAGES CXX)

option(QDIFF_WERROR "Treat warnings as errors" OFF)
option(QDIFF_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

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

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE
  blocks.cpp module.cpp platform.cpp pool.cpp products.cpp program.cpp)
target_compile_options(_native PRIVATE ${flags})
target_compile_definitions(_native PRIVATE
  QDIFF_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_link_libraries(_native PRIVATE Threads::Threads)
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
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 avx2 ${avx2})
  add_kernels(avx512 avx512 ${avx512})
  add_kernels(avx512vnni avx512 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon -march=armv8.2-a+dotprod)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_kernels(i8mm i8mm -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()
