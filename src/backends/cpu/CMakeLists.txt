file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
smalt_add_module(smalt_backend_cpu ${sources})
smalt_unite_folders(smalt_backend_cpu)

# Everything else is compiled once for each instruction set.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM kernel_sources ${sources})
set(SMALT_CPU_ISAS generic avx2 avx512 CACHE STRING
    "The instruction sets to build; naming only this machine's shortens a development build")
function(add_kernel_library name)
  if(NOT name IN_LIST SMALT_CPU_ISAS)
    return()
  endif()
  smalt_add_module(smalt_cpu_${name} ${kernel_sources})
  # Views may overlap, so a loop over several vectorises only behind this many checks.
  target_compile_options(smalt_cpu_${name} PRIVATE ${ARGN}
                         $<$<CXX_COMPILER_ID:GNU>:--param=vect-max-version-for-alias-checks=32>)
endfunction()

# The portable kernels' short loops gain little from -O3, which would double the time to compile them.
set(light -O2 -funswitch-loops -fversion-loops-for-strides -fvect-cost-model=dynamic
          --param=vect-epilogues-nomask=0)
set_source_files_properties(
  tables.cpp kmeans/portable.cpp tensor/tensors.cpp
  PROPERTIES COMPILE_OPTIONS "$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:${light}>")

add_kernel_library(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  add_kernel_library(avx2 ${avx2})
  # Kernels use the bf16 instructions only where the device's architecture is "avx512bf16".
  add_kernel_library(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16
                     -mprefer-vector-width=512)
endif()
