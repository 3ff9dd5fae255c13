# The library is instrumented, and shows its private functions. The back ends are as usual.
set(sanitizers address,undefined)
get_target_property(components smalt LINK_LIBRARIES)
list(FILTER components INCLUDE REGEX ^smalt_)
foreach(component IN LISTS components)
  target_compile_options(${component} PRIVATE -O1 -g1 -fsanitize=fuzzer-no-link,${sanitizers}
                                              -fno-sanitize-recover=all)
  set_target_properties(${component} PROPERTIES CXX_VISIBILITY_PRESET default)
endforeach()

foreach(reader checkpoint config snapshot)
  add_executable(fuzz_${reader} ${reader}.cpp)
  target_compile_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer,${sanitizers})
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer,${sanitizers})
  target_link_libraries(fuzz_${reader} PRIVATE smalt smalt_internal)
  add_dependencies(fuzz_${reader} smalt_backend_cpu smalt_cpu_generic)
endforeach()
