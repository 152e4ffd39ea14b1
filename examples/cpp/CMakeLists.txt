cmake_minimum_required(VERSION 3.22)
project(compile_and_run LANGUAGES CXX)

find_package(deuteron REQUIRED)
add_executable(compile_and_run compile_and_run.cpp)
target_link_libraries(compile_and_run PRIVATE deuteron::deuteron)
