find_package(CudaDriverHeader)
if(NOT CudaDriverHeader_FOUND)
  message(WARNING "cuda.h was not found, so the cuda back end is left out. "
                  "To build it: pip install nvidia-cuda-runtime-cu12")
  return()
endif()

# An object library, so that the tests can plan and compile kernels without a GPU.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(smalt_cuda OBJECT ${sources})
smalt_unite(smalt_cuda)
target_compile_options(smalt_cuda PRIVATE $<$<CONFIG:Release>:-O2> ${SMALT_QUICKER})
target_link_libraries(smalt_cuda PUBLIC smalt smalt_internal CudaDriverHeader::CudaDriverHeader
                                        ${CMAKE_DL_LIBS})
smalt_add_module(smalt_backend_cuda)
target_link_libraries(smalt_backend_cuda PRIVATE smalt_cuda)
