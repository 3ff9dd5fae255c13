# nlohmann/json, from its Python package or from the system.
list(TRANSFORM SMALT_PYTHON_PATH APPEND /nlohmann_json/include OUTPUT_VARIABLE hints)
find_path(json_directory nlohmann/json.hpp HINTS ${hints} NO_CACHE)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  NlohmannJson REQUIRED_VARS json_directory
  REASON_FAILURE_MESSAGE "Install nlohmann-json3-dev, or add its prefix to CMAKE_PREFIX_PATH.")
if(NlohmannJson_FOUND AND NOT TARGET NlohmannJson::NlohmannJson)
  add_library(NlohmannJson::NlohmannJson INTERFACE IMPORTED GLOBAL)
  target_include_directories(NlohmannJson::NlohmannJson INTERFACE ${json_directory})
endif()
