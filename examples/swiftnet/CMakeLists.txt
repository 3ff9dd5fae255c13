# cmake -S . -B build -DCMAKE_PREFIX_PATH=$(python -c "import smalt; print(smalt.__path__[0])")
cmake_minimum_required(VERSION 3.24)
project(swiftnet LANGUAGES CXX)

find_package(smalt REQUIRED)
add_executable(swiftnet swiftnet.cpp)
target_link_libraries(swiftnet PRIVATE smalt::smalt)
