find_package(Threads REQUIRED)

# Each file in isa/ names its own instruction set, so all sources take the same flags.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(mlx_paged_cpu STATIC ${sources})
set_target_properties(mlx_paged_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON
                                               CXX_VISIBILITY_PRESET hidden)
target_compile_features(mlx_paged_cpu PUBLIC cxx_std_20)
# GCC vectorises no loop with a choice in it if floating point may trap.
target_compile_options(mlx_paged_cpu PRIVATE -ffp-contract=fast -fno-trapping-math)
target_include_directories(mlx_paged_cpu PUBLIC .. ../.. ../../metal)
target_link_libraries(mlx_paged_cpu PRIVATE Threads::Threads)
