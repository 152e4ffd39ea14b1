# Installs the C++ library, its headers, and what `find_package(deuteron)` looks for.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/deuteron)
set(version_file ${PROJECT_BINARY_DIR}/deuteron-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY AnyNewerVersion)

install(
  TARGETS deuteron
  EXPORT deuteron-targets
  ARCHIVE COMPONENT library
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library)
install(EXPORT deuteron-targets NAMESPACE deuteron:: DESTINATION ${package_folder} COMPONENT library)
install(FILES cmake/deuteron-config.cmake ${version_file} DESTINATION ${package_folder}
        COMPONENT library)
