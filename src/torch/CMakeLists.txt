# The shim must match the user's PyTorch, so it is installed as source, and smalt.torch compiles it on
# first import. This target compiles it against the PyTorch beside the build, for editors and linters.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(smalt_torch OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(smalt_torch PRIVATE smalt smalt_internal)
target_include_directories(smalt_torch SYSTEM PRIVATE ${Python_SITELIB}/torch/include)
set_target_properties(smalt_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

install(DIRECTORY . DESTINATION include/smalt/portable/torch_shim FILES_MATCHING PATTERN *.?pp)
