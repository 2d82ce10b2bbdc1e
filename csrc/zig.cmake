# A toolchain that builds for any system with zig's Clang, which brings each one's headers and links
# the C++ runtime in. The environment names the program in TT_ZIG, and the target in TT_ZIG_TARGET.
set(target $ENV{TT_ZIG_TARGET})
set(CMAKE_CXX_COMPILER $ENV{TT_ZIG} c++ -target ${target})
string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${target})
if(NOT target MATCHES windows)  # There the runtime's symbols go to a file of their own.
  list(APPEND CMAKE_CXX_COMPILER -s)
endif()
if(target MATCHES windows)
  set(CMAKE_SYSTEM_NAME Windows)
elseif(target MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL unused CACHE FILEPATH "CMake wants one, and never runs it here")
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()

# zig adds debugging information unless it is told not to.
set(CMAKE_CXX_FLAGS_INIT -g0)
# A probe that is linked would build the C++ runtime again for its own instruction set.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_ARCHIVE_CREATE "\"$ENV{TT_ZIG}\" ar qc <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")

set(TT_AVX512_FLAGS -mevex512 CACHE STRING "")
set(TT_DOTPROD_FLAGS -mcpu=baseline+v8_2a+dotprod CACHE STRING "")
set(TT_STATIC_FLAGS "" CACHE STRING "")
