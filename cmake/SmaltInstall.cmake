# The CMake package. In a wheel, the prefix is the Python package's folder.
include(CMakePackageConfigHelpers)

install(TARGETS smalt EXPORT smalt LIBRARY DESTINATION lib)
install(DIRECTORY include/smalt DESTINATION include)
# For back ends built elsewhere, which compile the portable kernels themselves.
install(DIRECTORY src/kernels DESTINATION include/smalt/portable)
install(EXPORT smalt NAMESPACE smalt:: FILE smalt-config.cmake DESTINATION lib/cmake/smalt)
write_basic_package_version_file(smalt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/smalt-config-version.cmake DESTINATION lib/cmake/smalt)
