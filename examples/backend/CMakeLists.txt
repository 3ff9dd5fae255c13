# cmake -S . -B build -DCMAKE_PREFIX_PATH=$(python -c "import smalt; print(smalt.__path__[0])")
# cmake --build build && SMALT_BACKEND_PATH=$PWD/build smalt devices
cmake_minimum_required(VERSION 3.24)
project(toy_backend LANGUAGES CXX)

find_package(smalt REQUIRED)
add_library(smalt_backend_toy MODULE toy.cpp)
target_link_libraries(smalt_backend_toy PRIVATE smalt::backend)
target_compile_options(smalt_backend_toy PRIVATE $<IF:$<CONFIG:Debug>,-O0,-O2>)
set_target_properties(smalt_backend_toy PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden
                                                   VISIBILITY_INLINES_HIDDEN ON)
