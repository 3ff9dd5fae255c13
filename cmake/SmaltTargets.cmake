# Settings that all of Smalt's own targets share.
add_library(smalt_internal INTERFACE)
target_include_directories(smalt_internal INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                    ${PROJECT_SOURCE_DIR}/src)
# For host code and the CPU's modest kernels, where these passes take a twentieth of the time to
# compile and gain next to nothing. Vectorised exponentials would lose a seventh of their speed.
set(SMALT_QUICKER $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns2 -fno-ipa-icf -fno-gcse>)
# Products and sums fuse only where the code says so. Kernels read neither errno nor the
# floating-point flags, and saying so lets their loops vectorise.
set(SMALT_KERNEL_OPTIONS -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_compile_options(smalt_internal INTERFACE ${SMALT_KERNEL_OPTIONS})
# The analyses behind warnings take time, which an installation would spend for no reader.
if(SMALT_WERROR OR SMALT_TESTS OR NOT SKBUILD)
  target_compile_options(smalt_internal INTERFACE -Wall -Wextra -Wno-missing-field-initializers
                                                  $<$<BOOL:${SMALT_WERROR}>:-Werror>)
else()
  target_compile_options(smalt_internal INTERFACE -w)
endif()
# By default GCC starts to collect its garbage at 128 MiB, which slows large units.
target_compile_options(smalt_internal
                       INTERFACE $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=786432>)

# Ninja would run two compilers more than there are cores. Each wants a gigabyte, so that is slower.
if(SKBUILD AND NOT DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
  include(ProcessorCount)
  ProcessorCount(cores)
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS compilers=${cores})
  set(CMAKE_JOB_POOL_COMPILE compilers)
endif()

# A library that the runtime opens from lib/smalt/. It exports its entry points and nothing else.
function(smalt_add_module name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE smalt smalt_internal)
  target_link_options(${name} PRIVATE LINKER:--no-undefined
                      LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/module.map)
  set_target_properties(
    ${name} PROPERTIES PREFIX "" INSTALL_RPATH "$ORIGIN/.."
                       LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/smalt)
  install(TARGETS ${name} LIBRARY DESTINATION lib/smalt)
endfunction()

# Most of a small file's time goes on headers, and on templates that its neighbours instantiate too.
# So a target's sources are compiled as one unit, and their private names must differ. A source with
# options of its own stays apart.
function(smalt_unite target)
  # GCC takes the included sources for headers, where a private type in a class would be a fault.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SMALT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()
