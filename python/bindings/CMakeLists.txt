list(TRANSFORM SMALT_PYTHON_PATH APPEND /nanobind/cmake OUTPUT_VARIABLE hints)
unset(nanobind_DIR CACHE)  # pip builds in a new environment each time.
find_package(nanobind CONFIG REQUIRED HINTS ${hints})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN smalt ${sources})
smalt_unite(_core)
get_target_property(nanobind_library _core LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ${SMALT_UNITY}
                                                     UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE smalt smalt_internal)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _core LIBRARY DESTINATION .)

nanobind_add_stub(core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core
                  PYTHON_PATH $<TARGET_FILE_DIR:_core>)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION .)
