if(SKBUILD)
  set(necessity REQUIRED)
else()
  set(necessity QUIET)
endif()
find_package(Python 3.11 ${necessity} COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(Python_FOUND)
  find_package(nanobind CONFIG ${necessity})
endif()
if(NOT nanobind_FOUND)
  message(STATUS "Found no Python with nanobind; building the C++ library alone")
  return()
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_compile_options(_core PRIVATE ${deuteron_warnings})
target_compile_definitions(_core PRIVATE DEUTERON_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE deuteron)
install(TARGETS _core LIBRARY DESTINATION deuteron COMPONENT python)
