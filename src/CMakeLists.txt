find_package(NlohmannJson REQUIRED)
find_package(Threads REQUIRED)

# Back ends that compile at run time get these from the library, not from the disk.
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/include/smalt/kernel/*.hpp kernels/*.hpp)
file(GLOB backend_kernel_headers CONFIGURE_DEPENDS backends/*/kernels/*.hpp)
list(APPEND kernel_headers ${backend_kernel_headers} ${PROJECT_SOURCE_DIR}/include/smalt/kernel.hpp)
set(embed ${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake)
add_custom_command(
  OUTPUT embedded_headers.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DHEADERS=${kernel_headers}"
          -DOUTPUT=embedded_headers.cpp -P ${embed}
  DEPENDS ${kernel_headers} ${embed}
  COMMENT "Embedding the kernel headers"
  VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp nn/*.cpp kmeans/*.cpp tensor/*.cpp)
add_library(smalt SHARED ${sources} embedded_headers.cpp)
add_library(smalt::smalt ALIAS smalt)
target_compile_features(smalt PUBLIC cxx_std_20)
# The host code only plans and launches; -O3 would double its compile time for nothing.
target_compile_options(smalt PRIVATE $<$<CONFIG:Release>:-O2>)
target_include_directories(smalt PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:include>)
target_link_libraries(smalt PRIVATE smalt_internal NlohmannJson::NlohmannJson Threads::Threads
                                    ${CMAKE_DL_LIBS})
set_target_properties(smalt PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The PyTorch device's shim is compiled against these where it is first imported.
install(FILES tensor/operators.hpp tensor/runtime.hpp tensor/tensor.hpp
        DESTINATION include/smalt/portable/tensor)

file(GLOB backends CONFIGURE_DEPENDS backends/*/CMakeLists.txt)
foreach(backend IN LISTS backends)
  cmake_path(GET backend PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()
