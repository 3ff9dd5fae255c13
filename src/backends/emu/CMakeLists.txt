file(GLOB sources CONFIGURE_DEPENDS *.cpp)
smalt_add_module(smalt_backend_emu ${sources})
target_compile_definitions(smalt_backend_emu
                           PRIVATE SMALT_TARGET_HEADER="smalt/kernel/target/emu.hpp")
# Kernels spend their time in the checks, so optimising them harder would only slow the build.
target_compile_options(smalt_backend_emu PRIVATE $<$<CONFIG:Release>:-O2> -fstack-clash-protection)
set_source_files_properties(portable.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Og>)
smalt_unite(smalt_backend_emu)
