find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  FetchContent_Declare(
    googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

# Files named cuda_*_test.cpp plan and compile GPU kernels, which needs NVRTC but no GPU.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
file(GLOB cuda_tests CONFIGURE_DEPENDS cuda_*_test.cpp)
list(FILTER tests EXCLUDE REGEX "/cuda_[^/]*$")

# Built on request, so that installing does not wait for them.
add_custom_target(smalt_all_tests)
function(add_test_program name)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  add_dependencies(smalt_all_tests ${name})
  smalt_unite(${name})
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O0>)
  target_link_libraries(${name} PRIVATE smalt smalt_internal GTest::gtest_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

add_test_program(smalt_tests ${tests})
add_test(NAME smalt_tests COMMAND smalt_tests)
target_compile_definitions(smalt_tests PRIVATE SMALT_FUZZ_CORPUS="${PROJECT_SOURCE_DIR}/tests/fuzz/corpus")
target_link_libraries(smalt_tests PRIVATE smalt_sycl)

# NVIDIA's own headers, where they are installed. A toolkit comes first, since it is of one version.
set(vendor_headers /usr/local/cuda/include)
if(DEFINED ENV{CUDA_HOME})
  list(PREPEND vendor_headers $ENV{CUDA_HOME}/include)
endif()
foreach(package cu13 cublas cudnn cuda_runtime cuda_nvcc cuda_cccl)
  list(APPEND vendor_headers ${Python_SITELIB}/nvidia/${package}/include)
endforeach()
list(TRANSFORM vendor_headers PREPEND -isystem)
set_property(SOURCE vendor_libraries_test.cpp PROPERTY COMPILE_OPTIONS ${vendor_headers}
             -Wno-deprecated-declarations)

if(TARGET smalt_cuda)
  add_test_program(smalt_cuda_compile_tests ${cuda_tests})
  # The tuned kernels, as Hopper gets them. `make test-gpus` has the rest.
  add_test(NAME smalt_cuda_compile_tests COMMAND smalt_cuda_compile_tests
           --gtest_filter=-*/sm61:*/sm75:*/sm80:*/sm120:*EveryKernelCompiles/*)
  target_link_libraries(smalt_cuda_compile_tests PRIVATE smalt_cuda)
  target_compile_definitions(smalt_cuda_compile_tests PRIVATE SMALT_SITE_PACKAGES="${Python_SITELIB}")
endif()

# The tests build these examples against the installed package. Here they are only linted.
add_library(toy_backend MODULE EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/backend/toy.cpp)
target_link_libraries(toy_backend PRIVATE smalt smalt_internal)
add_executable(swiftnet EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/swiftnet/swiftnet.cpp)
target_link_libraries(swiftnet PRIVATE smalt)
