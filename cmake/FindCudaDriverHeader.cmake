# cuda.h alone, from NVIDIA's Python package or from a toolkit. Nothing is linked.
list(TRANSFORM SMALT_PYTHON_PATH APPEND /nvidia/cuda_runtime/include OUTPUT_VARIABLE hints)
find_path(cuda_directory cuda.h HINTS ${hints} $ENV{CUDA_HOME}/include
          PATHS /usr/local/cuda/include NO_CACHE)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CudaDriverHeader REQUIRED_VARS cuda_directory)
if(CudaDriverHeader_FOUND AND NOT TARGET CudaDriverHeader::CudaDriverHeader)
  add_library(CudaDriverHeader::CudaDriverHeader INTERFACE IMPORTED GLOBAL)
  target_include_directories(CudaDriverHeader::CudaDriverHeader INTERFACE ${cuda_directory})
endif()
