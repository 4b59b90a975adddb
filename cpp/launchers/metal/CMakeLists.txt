target_sources(_ext PRIVATE core_count.cpp launcher.cpp)
target_compile_definitions(_ext PRIVATE MLX_PAGED_HAS_GPU _METAL_)
target_include_directories(_ext SYSTEM PRIVATE ${MLX_ROOT}/include/metal_cpp)
target_link_libraries(_ext PRIVATE "-framework CoreFoundation" "-framework Foundation"
                                   "-framework IOKit" "-framework Metal")
