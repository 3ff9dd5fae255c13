# The library is instrumented, and shows its private functions. The back ends are as usual.
set(sanitizers address,undefined)
target_compile_options(smalt PRIVATE -O1 -g1 -fsanitize=fuzzer-no-link,${sanitizers}
                                     -fno-sanitize-recover=all)
set_target_properties(smalt PROPERTIES CXX_VISIBILITY_PRESET default)

foreach(reader checkpoint config snapshot)
  add_executable(fuzz_${reader} ${reader}.cpp)
  target_compile_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer,${sanitizers})
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer,${sanitizers})
  target_link_libraries(fuzz_${reader} PRIVATE smalt smalt_internal)
  add_dependencies(fuzz_${reader} smalt_backend_cpu smalt_cpu_generic)
endforeach()
