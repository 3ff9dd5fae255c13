# The module plans and diagnoses, and needs no SYCL. An object library, so that tests can call it.
set(flags_file ${CMAKE_CURRENT_SOURCE_DIR}/dpcpp/flags.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${flags_file})
file(STRINGS ${flags_file} flags)
list(JOIN flags " " flags_text)
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp linalg/*.cpp attention/*.cpp mlp/*.cpp
     kmeans/*.cpp)
add_library(smalt_sycl OBJECT ${sources})
smalt_unite(smalt_sycl)
target_compile_definitions(smalt_sycl PRIVATE SMALT_DPCPP_FLAGS="${flags_text}")
target_compile_options(smalt_sycl PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(smalt_sycl PUBLIC smalt smalt_internal ${CMAKE_DL_LIBS})
smalt_add_module(smalt_backend_sycl)
target_link_libraries(smalt_backend_sycl PRIVATE smalt_sycl)

# What `smalt install-sycl` builds the other half from.
install(DIRECTORY dpcpp DESTINATION include/smalt/portable/backends/sycl)
install(DIRECTORY . DESTINATION include/smalt/portable/backends/sycl FILES_MATCHING PATTERN *.hpp)

find_program(SMALT_DPCPP icpx DOC "Intel's DPC++ compiler, for the sycl back end")
if(NOT SMALT_DPCPP)
  return()
endif()

execute_process(COMMAND ${SMALT_DPCPP} --version OUTPUT_VARIABLE banner COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "20[0-9][0-9]\\.[0-9]+\\.[0-9]+" release "${banner}")
if(NOT release VERSION_GREATER_EQUAL 2025.1)
  message(WARNING "${SMALT_DPCPP} is older than 2025.1, so SYCL devices are left out.")
  return()
endif()

file(GLOB dpcpp_sources CONFIGURE_DEPENDS dpcpp/*.cpp)
foreach(source IN LISTS dpcpp_sources)
  cmake_path(GET source STEM name)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${SMALT_DPCPP} ${flags} -std=c++20 -fPIC -fvisibility=hidden -Wall
            $<$<BOOL:${SMALT_WERROR}>:-Werror> -I${PROJECT_SOURCE_DIR}/include
            -I${PROJECT_SOURCE_DIR}/src -MMD -MF ${name}.d -c ${source} -o ${name}.o
    DEPENDS ${source} ${flags_file}
    DEPFILE ${name}.d
    COMMAND_EXPAND_LISTS VERBATIM)
  list(APPEND objects ${name}.o)
endforeach()

set(library ${PROJECT_BINARY_DIR}/lib/smalt/smalt_sycl)
cmake_path(GET SMALT_DPCPP PARENT_PATH bin)
add_custom_command(
  OUTPUT ${library}.so
  COMMAND ${SMALT_DPCPP} ${flags} -shared ${objects} -L$<TARGET_FILE_DIR:smalt> -lsmalt
          -Wl,-rpath,${bin}/../lib -o ${library}.so
  DEPENDS ${objects}
  VERBATIM)
add_custom_target(smalt_sycl_dpcpp ALL DEPENDS ${library}.so)
add_dependencies(smalt_sycl_dpcpp smalt)
file(GENERATE OUTPUT ${library}.txt CONTENT "${release}\n${SMALT_DPCPP}\n")
install(FILES ${library}.so ${library}.txt DESTINATION lib/smalt)
