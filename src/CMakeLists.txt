find_package(NlohmannJson REQUIRED)
find_package(Threads REQUIRED)

# Back ends that compile at run time get these from the library, not from the disk.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/include/smalt/kernel/*.hpp kernels/*.hpp)
# SYCL's are there for the digest, by which a module that was built earlier is known to be stale.
file(GLOB_RECURSE backend_kernel_headers CONFIGURE_DEPENDS backends/cuda/*.cuh backends/sycl/*.hpp
     backends/cpu/entry.hpp backends/emu/entry.hpp)
list(APPEND kernel_headers ${backend_kernel_headers} ${PROJECT_SOURCE_DIR}/include/smalt/kernel.hpp)
set(embed ${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake)
add_custom_command(
  OUTPUT embedded_headers.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DHEADERS=${kernel_headers}"
          -DOUTPUT=embedded_headers.cpp -P ${embed}
  DEPENDS ${kernel_headers} ${embed}
  COMMENT "Embedding the kernel headers"
  VERBATIM)

add_library(smalt SHARED embedded_headers.cpp)
add_library(smalt::smalt ALIAS smalt)
target_compile_features(smalt PUBLIC cxx_std_20)
target_include_directories(smalt PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:include>)
target_link_libraries(smalt PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(smalt PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

function(add_component folder optimisation)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(smalt_${folder} OBJECT ${sources})
  smalt_unite(smalt_${folder})
  target_compile_options(smalt_${folder} PRIVATE $<$<CONFIG:Release>:${optimisation}>
                                                 ${SMALT_QUICKER})
  target_link_libraries(smalt_${folder} PRIVATE smalt_internal NlohmannJson::NlohmannJson)
  target_link_libraries(smalt PRIVATE smalt_${folder})
endfunction()

# The host code only plans and launches, so optimising it harder would only lengthen the build.
# KMeans has loops over its centres, and the last three are most of a small operator's time.
add_component(kmeans -O2)
add_component(nn -O1)
add_component(linalg -O2)
add_component(runtime -O2)
add_component(tensor -O2)

# The PyTorch shim and outside back ends are compiled against these.
install(DIRECTORY tensor DESTINATION include/smalt/portable FILES_MATCHING PATTERN *.hpp)

add_subdirectory(torch)

file(GLOB backends CONFIGURE_DEPENDS backends/*/CMakeLists.txt)
list(REVERSE backends)  # The CPU's many short units then come last, and keep every core busy.
foreach(backend IN LISTS backends)
  cmake_path(GET backend PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()
