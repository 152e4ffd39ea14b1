find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_compile_options(_core PRIVATE ${deuteron_warnings})
target_compile_definitions(_core PRIVATE DEUTERON_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE deuteron)
install(TARGETS _core LIBRARY DESTINATION deuteron)
