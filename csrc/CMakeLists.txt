cmake_minimum_required(VERSION 3.18)
project(torch_tiers LANGUAGES NONE)

include(CheckCXXSourceCompiles)
include(CheckLanguage)

set(TT_TEST_DRIVER "" CACHE FILEPATH "For tests: a program to link with the kernels")
# zig.cmake spells these differently.
set(TT_AVX512_FLAGS "" CACHE STRING "What else the compiler needs for vectors of 512 bits")
set(TT_DOTPROD_FLAGS -march=armv8.2-a+dotprod CACHE STRING "Enables Arm's dot product")
set(TT_STATIC_FLAGS -static CACHE STRING "Makes a DLL load where the compiler's own DLLs are not")

check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(MSVC OR NOT CMAKE_CXX_COMPILER)
  message(WARNING "The native kernels need GCC or Clang, on Windows that of mingw-w64. "
                  "Without them torch_tiers uses its plain-torch reference, which is far slower.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(kernels OBJECT abi.cpp dispatch.cpp products.cpp threads.cpp workers.cpp
            reader.cpp program/abi.cpp program/experts.cpp program/latent.cpp program/mixers.cpp
            program/routers.cpp program/run.cpp training/abi.cpp isa/scalar.cpp)
if(WIN32)
  target_sources(kernels PRIVATE system/windows.cpp)
  target_link_options(kernels INTERFACE ${TT_STATIC_FLAGS})
  # There GCC aligns the stack to 16 bytes, yet spills wider vectors with aligned moves (bug 54412).
  target_compile_options(kernels PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>")
elseif(APPLE)
  target_sources(kernels PRIVATE system/macos.cpp)
else()
  target_sources(kernels PRIVATE system/linux.cpp)
endif()
# A multiply is fused with an add only where the source says so: results must not vary by path.
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-fast-math -fno-strict-aliasing
                                       -fno-exceptions -fno-rtti -Wall -Wextra)
# GCC 12 warns of the undefined vectors that its own AVX-512 header makes on purpose.
target_compile_options(kernels PRIVATE
                       "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")

# Compiles isa/<name>.cpp with its own flags, if the compiler then defines `macro`.
function(instruction_set name macro)
  string(TOUPPER "TT_HAS_${name}" has)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#ifndef ${macro}\n#error\n#endif\nint main() {}" ${has})
  if(${has})
    target_sources(kernels PRIVATE isa/${name}.cpp)
    target_compile_definitions(kernels PRIVATE ${has})
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

set(avx2 -mavx2 -mfma -mf16c)
instruction_set(avx2 __AVX2__ ${avx2})
instruction_set(avx512_vnni __AVX512VNNI__ ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                -mavx512vnni ${TT_AVX512_FLAGS})
instruction_set(avx_vnni __AVXVNNI__ ${avx2} -mavxvnni)
instruction_set(neon_dot __ARM_FEATURE_DOTPROD ${TT_DOTPROD_FLAGS})

add_library(torch_tiers SHARED)
target_link_libraries(torch_tiers PRIVATE kernels Threads::Threads)
set_target_properties(torch_tiers PROPERTIES PREFIX lib NO_SONAME ON)
install(TARGETS torch_tiers LIBRARY DESTINATION torch_tiers/kernels
        RUNTIME DESTINATION torch_tiers/kernels ARCHIVE DESTINATION lib COMPONENT linking EXCLUDE_FROM_ALL)

if(TT_TEST_DRIVER)
  add_executable(driver ${TT_TEST_DRIVER})
  target_include_directories(driver PRIVATE .)
  target_link_libraries(driver PRIVATE kernels Threads::Threads)
endif()
