cmake_minimum_required(VERSION 3.18)
project(rnnserve LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "rnnserve needs a C++ compiler: install g++ or clang (on macOS, run xcode-select --install).")
endif()
enable_language(CXX)

option(RNNSERVE_SANITIZE "Build with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_compile_options(-Wall -ffp-contract=off -fno-math-errno)
if(RNNSERVE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB json_sources CONFIGURE_DEPENDS json/*.cpp)
set_source_files_properties(${json_sources} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)  # or selects do not vectorise
nanobind_add_module(_native NOMINSIZE NOSTRIP
  module.cpp cpu/bindings.cpp cpu/step_threads.cpp cpu/engine.cpp cpu/movement.cpp cpu/routine.cpp cpu/scan.cpp cpu/threads.cpp ${json_sources})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_variant name source lanes)
  add_library(${name} OBJECT cpu/${source}.cpp)
  target_compile_definitions(${name} PRIVATE RNNSERVE_VARIANT=${name} RNNSERVE_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_variant(simd128 variant 4)
add_variant(simd128_int16 fixed_point 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mfma -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns inside its own intrinsics
  add_variant(avx2 variant 8 ${avx2})
  add_variant(avx2_int16 fixed_point 8 ${avx2})
  add_variant(avx512 variant 16 ${avx512})
  add_variant(avx512_int16 fixed_point 16 ${avx512})
  add_variant(avx512_vnni fixed_point 16 ${avx512} -mavx512vnni)

  # Needs GCC 11 or Clang 12, and an assembler as new.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavxvnni)
  check_cxx_source_compiles("#include <immintrin.h>
    __m256i x; int main() { x = _mm256_dpwssd_avx_epi32(x, x, x); }" has_avx_vnni)
  if(has_avx_vnni)
    add_variant(avx2_vnni fixed_point 8 ${avx2} -mavxvnni)
    target_compile_definitions(_native PRIVATE RNNSERVE_HAS_AVX_VNNI)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION rnnserve)
# CuPy compiles these at load.
install(FILES cells.h functions.h operations.h DESTINATION rnnserve/kernels)
install(DIRECTORY cuda DESTINATION rnnserve/kernels)
