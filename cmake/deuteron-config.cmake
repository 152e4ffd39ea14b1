# Read by `find_package(deuteron)`. It defines the target deuteron::deuteron.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/deuteron-targets.cmake)
