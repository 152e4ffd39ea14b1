cmake_minimum_required(VERSION 3.22)
project(deuteron VERSION 0.1.0 LANGUAGES CXX)

option(DEUTERON_PYTHON "Build the Python extension, if Python and nanobind are there" ON)
option(DEUTERON_TESTS "Build the C++ tests" OFF)
option(DEUTERON_FUZZ "Build the fuzzers" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT DEUTERON_FUZZ)
  set(CMAKE_CXX_FLAGS "-O2 ${CMAKE_CXX_FLAGS}")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(deuteron_warnings -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND deuteron_warnings -Wno-restrict) # It fires on plain assignments to a std::string.
endif()

# Preludes are compiled with each kernel, at run time, so the library carries them as text.
file(GLOB_RECURSE preludes CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*prelude*.cuh
     src/*prelude*.h)
foreach(prelude ${preludes} src/ir/op_kind.h include/deuteron/tensor.h)
  string(REGEX MATCH "/.*" name ${prelude})
  set(literal ${PROJECT_BINARY_DIR}/embedded${name}.inc)
  add_custom_command(
    OUTPUT ${literal}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${PROJECT_SOURCE_DIR}/${prelude} -DOUTPUT=${literal} -P
            ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${prelude} cmake/embed.cmake
    VERBATIM)
  list(APPEND literals ${literal})
endforeach()

find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(deuteron STATIC ${sources} ${literals})
add_library(deuteron::deuteron ALIAS deuteron)
target_include_directories(
  deuteron
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>
  PRIVATE ${PROJECT_BINARY_DIR}/embedded)
target_compile_features(deuteron INTERFACE cxx_std_17)
target_compile_options(deuteron PRIVATE ${deuteron_warnings})
target_link_libraries(deuteron PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/install.cmake)

# The emulator runs every instruction of every test kernel, which is too slow unoptimised.
file(GLOB emulator_sources src/cuda/emulator/*.cpp)
set_source_files_properties(${emulator_sources} PROPERTIES COMPILE_OPTIONS -O3)

if(DEUTERON_PYTHON AND EXISTS ${PROJECT_SOURCE_DIR}/python/CMakeLists.txt)
  add_subdirectory(python)
endif()

if(DEUTERON_FUZZ)
  add_subdirectory(tests/fuzz)
endif()

if(DEUTERON_TESTS)
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    message(STATUS "GoogleTest is not installed; fetching it")
    include(FetchContent)
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(
      googletest
      GIT_REPOSITORY https://github.com/google/googletest.git
      GIT_TAG v1.15.2
      GIT_SHALLOW ON)
    FetchContent_MakeAvailable(googletest)
  endif()
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*.cpp)
  add_executable(deuteron_tests ${test_sources})
  target_include_directories(deuteron_tests PRIVATE tests)
  set_source_files_properties(
    tests/fuzz/corpus_test.cpp
    PROPERTIES COMPILE_DEFINITIONS DEUTERON_FUZZ_CORPUS="${PROJECT_SOURCE_DIR}/tests/fuzz/corpus")
  # Optimising the tests would take far longer than running them.
  target_compile_options(deuteron_tests PRIVATE ${deuteron_warnings} -O0)
  target_link_libraries(deuteron_tests PRIVATE deuteron GTest::gtest_main)
endif()
