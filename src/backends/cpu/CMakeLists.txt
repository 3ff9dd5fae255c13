file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
smalt_add_module(smalt_backend_cpu ${sources})
smalt_unite(smalt_backend_cpu)

# Everything else is compiled once for each instruction set.
file(GLOB_RECURSE tuned CONFIGURE_DEPENDS *.cpp)
set(portable tables.cpp tensor/tensors.cpp)
set(modest grid/portable.cpp kmeans/portable.cpp tensor/moving.cpp tensor/scientific.cpp)
list(TRANSFORM portable PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM modest PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(REMOVE_ITEM tuned ${sources} ${portable} ${modest})
# KMeans's microkernels are unrolled by hand, and the code around them is like the portable kernels.
set(kmeans ${tuned})
list(FILTER kmeans INCLUDE REGEX /cpu/kmeans/)
list(REMOVE_ITEM tuned ${kmeans})

# What is built on a processor with AVX2 will hardly run on one without, and still works if it does.
set(default_isas generic avx2 avx512)
if(SKBUILD AND NOT SMALT_TESTS AND NOT CMAKE_CROSSCOMPILING)
  file(STRINGS /proc/cpuinfo features REGEX "^flags.* fma .* avx2 .*bmi2" LIMIT_COUNT 1)
  if(features)
    list(REMOVE_ITEM default_isas generic)
  endif()
endif()
set(SMALT_CPU_ISAS ${default_isas} CACHE STRING
    "The instruction sets to build; naming only this machine's shortens a development build")

# The portable kernels' short loops gain little from -O3, which would double the time to compile them.
set(light -O2 -funswitch-loops -fversion-loops-for-strides -fvect-cost-model=dynamic
          --param=vect-epilogues-nomask=0)
set(light "$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:${light}>")

function(add_kernels name sources)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${sources})
  smalt_unite(${name})
  target_link_libraries(${name} PRIVATE smalt_internal)
  # Views may overlap, so a loop over several vectorises only behind this many checks.
  target_compile_options(
    ${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=vect-max-version-for-alias-checks=32> ${ARGN})
endfunction()

# The `modest` kernels gain little from wider vectors, so they may be built for a narrower set.
function(add_kernel_library isa modest_isa)
  if(NOT isa IN_LIST SMALT_CPU_ISAS)
    return()
  endif()
  # The longest first, so that no core idles at the end of the build.
  add_kernels(smalt_portable_${isa} "${portable}" "${light}" ${flags_${isa}})
  add_kernels(smalt_kmeans_${isa} "${kmeans}" "${light}" ${flags_${isa}})
  add_kernels(smalt_tuned_${isa} "${tuned}" ${flags_${isa}})
  if(NOT TARGET smalt_modest_${modest_isa})
    add_kernels(smalt_modest_${modest_isa} "${modest}" "${light}" ${SMALT_QUICKER}
                ${flags_${modest_isa}})
  endif()
  smalt_add_module(smalt_cpu_${isa})
  target_link_libraries(smalt_cpu_${isa} PRIVATE smalt_tuned_${isa} smalt_portable_${isa}
                                                 smalt_kmeans_${isa} smalt_modest_${modest_isa})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Few processors still lack AVX2, so every installation need not wait for their best code.
  set(flags_generic $<$<CONFIG:Release>:-O1>)
  set(flags_avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  # Kernels use the bf16 instructions, and AMX, only where matrix_unit() says that they exist.
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16
                   -mprefer-vector-width=512)
  add_kernel_library(avx2 avx2)
  add_kernel_library(avx512 avx2)
endif()
add_kernel_library(generic generic)
