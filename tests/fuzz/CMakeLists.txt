# The fuzzers compile only the sources that they reach, with sanitizers. They need Clang.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "libFuzzer comes with Clang: set CMAKE_CXX_COMPILER to clang++")
endif()

set(root ${PROJECT_SOURCE_DIR})
file(GLOB fuzzed_sources CONFIGURE_DEPENDS ${root}/src/frontend/*.cpp ${root}/src/ir/*.cpp
     ${root}/src/passes/*.cpp ${root}/src/support/*.cpp ${root}/src/triton/*.cpp)
add_library(deuteron_fuzzed OBJECT ${fuzzed_sources} ${root}/src/runtime/standard_names.cpp
                                   targets.cpp ttir_target.cpp)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
target_include_directories(deuteron_fuzzed PRIVATE ${root}/src ${root}/tests)
target_compile_definitions(deuteron_fuzzed PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(deuteron_fuzzed PRIVATE ${sanitizers} -fsanitize=fuzzer-no-link -O1
                                               -gline-tables-only)

foreach(name source ir ttir)
  add_executable(fuzz_${name} $<TARGET_OBJECTS:deuteron_fuzzed>)
  target_link_options(fuzz_${name} PRIVATE ${sanitizers} -fsanitize=fuzzer
                      LINKER:--defsym=LLVMFuzzerTestOneInput=deuteron_fuzz_${name})
endforeach()
