# The CMake package. In a wheel, the prefix is the Python package's folder.
include(CMakePackageConfigHelpers)

install(TARGETS smalt EXPORT smalt LIBRARY DESTINATION lib)
install(DIRECTORY include/smalt DESTINATION include)

# What a back end that is built elsewhere links: it compiles the portable kernels itself.
add_library(smalt_backend INTERFACE)
set_target_properties(smalt_backend PROPERTIES EXPORT_NAME backend)
target_link_libraries(smalt_backend INTERFACE smalt)
target_compile_options(smalt_backend INTERFACE ${SMALT_KERNEL_OPTIONS})
install(TARGETS smalt_backend EXPORT smalt INCLUDES DESTINATION include/smalt/portable)
install(DIRECTORY src/kernels DESTINATION include/smalt/portable)

install(EXPORT smalt NAMESPACE smalt:: FILE smalt-config.cmake DESTINATION lib/cmake/smalt)
write_basic_package_version_file(smalt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/smalt-config-version.cmake DESTINATION lib/cmake/smalt)
